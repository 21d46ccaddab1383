"""The programs that `scale` and `plot` launch inside a framework's environment."""
