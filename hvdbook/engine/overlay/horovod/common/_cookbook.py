"""Only the Horovod Cookbook's build has this module. The doctor looks for it."""
