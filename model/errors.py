"""The one exception that means "the user can fix this"."""


class InputError(ValueError):
    """A fault in settings or files. The command line prints its message without a traceback."""
