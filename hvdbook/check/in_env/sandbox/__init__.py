"""Runs a job so that the kernel refuses every write to a real file."""
