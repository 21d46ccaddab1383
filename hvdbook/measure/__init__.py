"""Measures how a script scales, and predicts it."""
