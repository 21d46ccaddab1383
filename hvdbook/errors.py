"""Failures that are reported without a traceback."""


class UserError(Exception):
    """A failure that the user can fix. Its message gives the cause and the fix."""


class Interrupted(BaseException):
    """A signal asked the command to stop."""

    def __init__(self, signum: int) -> None:
        super().__init__(signum)
        self.signum = signum
