"""Checks a training script: the observations of its ranks go in, and findings come out."""
