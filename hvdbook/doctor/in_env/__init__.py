"""The doctor's probe, with one module for each thing that it checks."""
