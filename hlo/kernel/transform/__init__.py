"""Rewrites of the kernel IR that change how a kernel can be scheduled, and not what it computes."""
