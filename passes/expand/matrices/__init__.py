"""Factorisations, triangular solves and FFTs: each is unrolled, or becomes a routine, or else a loop."""
