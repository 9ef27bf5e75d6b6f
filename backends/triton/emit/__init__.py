"""Writes Triton source from the kernel IR and a schedule."""
