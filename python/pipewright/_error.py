class Error(RuntimeError):
    """Every failure that Pipewright reports. The message says what went wrong, where, and what to do about it."""

    rank: int | None = None
    """The rank that is at fault, if it is one."""
