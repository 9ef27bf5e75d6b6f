"""Calls of NVIDIA's libraries that can stand in for a kernel."""
