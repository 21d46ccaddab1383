"""The launchers that run inside a framework's environment."""
