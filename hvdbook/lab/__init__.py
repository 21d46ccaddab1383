"""Runs notebooks on real ranks: from the command line, and in JupyterLab."""
