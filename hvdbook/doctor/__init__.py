"""Checks a machine or a cluster with a real job."""
