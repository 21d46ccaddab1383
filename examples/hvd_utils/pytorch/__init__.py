"""The parts that are particular to PyTorch."""
