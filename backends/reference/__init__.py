"""The back ends that others are checked against: NumPy, and XLA."""
