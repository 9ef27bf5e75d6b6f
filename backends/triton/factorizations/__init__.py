"""The on-chip routines: GPU kernels that keep each matrix of a batch in registers."""
