"""Starts jobs: the launcher's command, hosts, network, elastic flags, notebooks and the lab."""
