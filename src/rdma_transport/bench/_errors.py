"""Why a run ends early."""


class BenchError(Exception):
    """The run cannot go on. The message is all that the user needs."""


class UnavailableError(BenchError):
    """One link or library cannot be used here, though others may be."""
