"""Cuts one device's module into our parts, and the collectives and other hosted ops that XLA runs between them."""
