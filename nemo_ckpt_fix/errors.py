"""The exceptions that reach users, and the two signals that steer the library from within."""


class NemoCkptFixError(Exception):
    """The base of every exception that this package raises."""


class SettingsError(NemoCkptFixError):
    """A NEMO_CKPT_FIX_* variable cannot be understood."""


class PatchError(NemoCkptFixError):
    """In strict mode, a patch does not fit the installed upstream code."""


class CheckpointError(NemoCkptFixError):
    """A save, load or gather failed. Every rank raises it.

    `ranks` holds the first few ranks at fault, where they are known.
    """

    def __init__(self, message: str, ranks: tuple[int, ...] = ()) -> None:
        super().__init__(message)
        self.ranks = ranks


class Misfit(Exception):
    """Upstream's code does not have the shape that a patch was written for."""


class Final(Exception):
    """Raised from an error that must not be retried, however transient it looks."""
