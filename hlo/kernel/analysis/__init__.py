"""Facts about a kernel, for cost models and schedules."""
