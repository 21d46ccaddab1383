"""Programs that run inside a framework's environment, where hvdbook is not installed.

The rest of hvdbook launches them by their paths, and never imports them.
"""
