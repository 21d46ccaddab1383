"""What goes into an environment, where it lives, and how it is built."""
