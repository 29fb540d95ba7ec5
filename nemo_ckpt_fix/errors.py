"""The exceptions that reach users, and those that steer the library from within."""

import errno

#: Lustre, NFS and FUSE mounts recover from these, unlike a full disk or a refused permission.
_TRANSIENT = frozenset({
    errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN, errno.ENOTCONN, errno.ESHUTDOWN,
    errno.EFAULT, errno.EOVERFLOW,
})  # fmt: skip


class NemoCkptFixError(BaseException):
    """The base of every exception that this package raises.

    Each is an Exception too, except where it stands for torch's CheckpointException, which is none.
    """


class SettingsError(NemoCkptFixError, Exception):
    """A NEMO_CKPT_FIX_* variable cannot be understood."""


class PatchError(NemoCkptFixError, Exception):
    """In strict mode, a patch does not fit the installed upstream code."""


class CheckpointError(NemoCkptFixError):
    """A save, load or gather failed. Every rank raises it.

    `ranks` holds the first few ranks at fault, where they are known. Within the package, make one
    with stock_errors.combine(), which gives it the other classes that it needs.
    """

    def __init__(self, message: str, ranks: tuple[int, ...] = ()) -> None:
        super().__init__(message)
        self.ranks = ranks


class DamagedCheckpointError(CheckpointError):
    """A load has proof that what is on storage is not what was saved. Every rank raises it.

    `path` is the checkpoint, `file` the first damaged file in it, `tensor` the key or None, and
    `problem` what is wrong.
    """

    path = file = problem = ""
    tensor: str | None = None


class GateError(Exception):
    """Upstream's code does not have the shape that a patch was written for."""


class Damage(Exception):
    """A check has proof that these bytes are not what was saved."""


class Unknown(Exception):
    """A check has met something that it does not recognize, which proves nothing."""


class NotRetryable(Exception):
    """Raised from an error that must not be retried, however transient it looks."""


class Retryable(Exception):
    """Raised from an error that its catcher knows a retry will cure."""


def is_transient_io_error(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in _TRANSIENT
