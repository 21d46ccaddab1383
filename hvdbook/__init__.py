"""The Horovod Cookbook's command: it builds environments and launches examples."""

__version__ = "0.1.0"
