"""Runs Triton kernels on the CPU, on checked memory, with the results that a GPU would give."""
