"""The Jupyter kernel that runs each cell on several ranks.

JupyterLab talks to one kernel, the relay. The relay has horovodrun start an ordinary IPython kernel
for each rank, sends every cell to all of them, and shows their outputs with the rank before each.
"""
