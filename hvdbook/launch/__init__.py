"""Starts jobs: the launcher's command, hosts, network and elastic flags."""
