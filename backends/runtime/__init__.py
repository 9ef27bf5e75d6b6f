"""What compilation makes, and what stores and runs it."""
