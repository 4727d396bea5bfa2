"""The base of every error that names a problem with the user's input or machine."""


class AutofdoError(Exception):
    """The message names the cause and, where there is one, the remedy."""
