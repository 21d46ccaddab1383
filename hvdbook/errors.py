"""Failures that are reported without a traceback."""


class UserError(Exception):
    """A failure that the user can mend. Its text names the cause and the cure."""


class Interrupted(BaseException):
    """A signal asked the command to stop."""

    def __init__(self, signum: int) -> None:
        super().__init__(signum)
        self.signum = signum
