"""Starts jobs: the launcher's command, hosts, network, elastic flags, notebooks and the lab."""

from hvdbook import aliases

__getattr__ = aliases.old_names(__name__)
