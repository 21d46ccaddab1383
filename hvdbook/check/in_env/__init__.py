"""The programs that `check` launches: the sandbox around a job, and the observer in each rank."""
