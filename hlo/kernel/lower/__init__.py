"""Lowering: from a group of HLO instructions to the kernel IR."""
