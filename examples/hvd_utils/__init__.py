"""What the training scripts only need to work: guards, metrics, checkpoints and file readers.

Keep this folder beside your script. It has a module for each job, and a folder for each framework.
"""
