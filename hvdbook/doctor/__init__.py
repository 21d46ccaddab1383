"""Checks a machine or a cluster with a real job."""

from hvdbook import aliases

__getattr__ = aliases.old_names(__name__)
