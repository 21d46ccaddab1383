"""The program that executes a notebook in one rank, and the kernel that runs cells on all ranks.

JupyterLab talks to one kernel, the relay. The relay has horovodrun start an ordinary IPython kernel
for each rank, sends every cell to all of them, and shows their outputs with the rank before each.
"""
