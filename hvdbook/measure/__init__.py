"""Measures how a script scales, predicts it, and plots the metrics of runs."""
