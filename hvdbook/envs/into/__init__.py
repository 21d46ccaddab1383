"""Installs our Horovod in an environment that the user has made."""
