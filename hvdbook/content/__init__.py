"""What the cookbook ships: its examples and notebooks, copies of them, and data sets."""
