"""The error for mistakes that a user can fix."""


class FovealError(ValueError):
    """Its message names the cause and the fix; the command line prints it without a traceback."""
