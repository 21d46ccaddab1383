"""Makes a short run on the ranks, and a run on one process, compute the same gradients.

Each run takes its first step as the script has it. That shows which tensors and which loaders the
script trains with. From then on, both use the weights that rank 0 had after that step. The ranks
record their batches, and the one process is given them. hvdbook/check/one_process.py starts both.
"""
