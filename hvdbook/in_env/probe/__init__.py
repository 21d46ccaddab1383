"""The doctor's probe: a module for each thing that it looks at and judges."""
