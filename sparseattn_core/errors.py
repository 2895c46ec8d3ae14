"""The errors that bad input raises. Each message is one line, with the cause and the remedy."""


class InputError(ValueError):
    """An argument, setting or file can't be used."""


class ArtifactError(InputError):
    """An artifact can't be read."""


class WriteError(InputError):
    """A file can't be written. Whatever was at its path is still there."""


class MismatchError(InputError):
    """An artifact belongs to another model or another document."""


class UnsupportedError(InputError):
    """The model or the way it is run is one that the plugin can't honour."""
