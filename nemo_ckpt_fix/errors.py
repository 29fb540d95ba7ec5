"""The exceptions that reach users, and those that steer the package from within.

A CheckpointError is also made to be the exception that stock raises, so that both are caught.
"""

import errno
import functools
import io
import pickle
from collections.abc import Iterable
from contextlib import suppress
from types import MemberDescriptorType
from typing import Any

#: Lustre, NFS and FUSE mounts recover from these, unlike a full disk or a refused permission.
TRANSIENT_ERRNOS = frozenset({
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


_MAX_BYTES = 1 << 16


class Combined(CheckpointError):
    """An error that has the attributes, `args` among them, of the exceptions that it stands for."""

    _message: str
    _kinds: tuple[type, ...]

    def __init__(self, message: str = "", ranks: tuple[int, ...] = ()) -> None:
        self.args, self._message, self.ranks = (message,), message, ranks

    def __str__(self) -> str:
        return self._message

    def __reduce__(self) -> tuple[Any, ...]:
        return unpack, (pack(self),)


def combine(
    message: str,
    ranks: tuple[int, ...] = (),
    stock: Iterable[BaseException | type] = (),
    *,
    is_exception: bool = True,
) -> CheckpointError:
    """Make a CheckpointError that is also each of `stock`, and unless told otherwise an Exception.

    Of two with the same attribute, the earlier counts. A class lends only its type.
    """
    stock = [*stock, Exception] if is_exception else list(stock)
    state: dict[str, Any] = {"args": (message,)}
    for each in reversed(stock):
        state |= _attributes(each) if isinstance(each, BaseException) else {}
    kinds = tuple(each if isinstance(each, type) else type(each) for each in stock)
    error = _restore(_class_of(kinds), state | {"_message": message, "ranks": ranks})
    assert isinstance(error, CheckpointError)
    return error


@functools.lru_cache(256)
def _class_of(kinds: tuple[type, ...]) -> type[BaseException]:
    """Derive a class from each kind, or else from the nearest of its bases that Python allows."""
    bases: list[type] = []
    found = _derive(bases)
    for kind in (part for each in kinds for part in _parts(each)):
        for base in kind.__mro__:
            if issubclass(found, base):
                break
            wider = [*(each for each in bases if not issubclass(base, each)), base]
            with suppress(TypeError):
                found, bases = _derive(wider), wider
                break
    return found


def _derive(bases: list[type]) -> type[BaseException]:
    members = {"__module__": "nemo_ckpt_fix", "_kinds": tuple(bases)}
    kind = type("CheckpointError", (Combined, *bases), members)
    _restore(kind, {})  # Some cannot be made without their arguments.
    return kind


def _parts(kind: type) -> tuple[type, ...]:
    return kind._kinds if issubclass(kind, Combined) else (kind,)


def pack(error: BaseException) -> bytes:
    """Pickle as much of an error as can cross processes.

    pickle itself would call its __init__, with the wrong arguments.
    """
    kinds = tuple(next(filter(_travels, kind.__mro__)) for kind in _parts(type(error)))
    state = {name: value for name, value in _attributes(error).items() if _travels(value)}
    if isinstance(error, Combined):
        state["_message"] = str(error)
    return pickle.dumps((isinstance(error, Combined), kinds, state))


def unpack(data: bytes) -> BaseException:
    combined, kinds, state = pickle.loads(data)
    return _restore(_class_of(kinds) if combined else kinds[0], state)


def _restore(kind: type[BaseException], state: dict[str, Any]) -> BaseException:
    # A class of several bases has to be made by the built-in one that gives it its layout.
    layout: Any = kind
    while layout.__module__ != "builtins":
        layout = layout.__base__
    error: BaseException = layout.__new__(kind)
    for name, value in state.items():
        with suppress(AttributeError, TypeError):
            object.__setattr__(error, name, value)
    return error


def _attributes(error: BaseException) -> dict[str, Any]:
    """Return all of an error's attributes.

    Built-in ones keep some outside __dict__, such as errno.
    """
    slots = {
        name: value
        for kind in type(error).__mro__
        for name, member in vars(kind).items()
        if isinstance(member, MemberDescriptorType)
        and not name.startswith("__")
        and (value := getattr(error, name, None)) is not None
    }
    return {"args": error.args, **slots, **vars(error)}


class _Small(pickle.Pickler):
    """A pickler that gives up on anything large.

    An AttributeError, for one, may hold the whole model.
    """

    def __init__(self) -> None:
        self._stream = io.BytesIO()
        super().__init__(self._stream)

    def persistent_id(self, value: Any) -> None:
        size = getattr(value, "nbytes", 0) if hasattr(type(value), "nbytes") else 0
        if self._stream.tell() + (size if isinstance(size, int) else 0) > _MAX_BYTES:
            raise OverflowError

    def dumps(self, value: object) -> bytes:
        self.dump(value)
        self.persistent_id(None)
        return self._stream.getvalue()


def _travels(value: object) -> bool:
    with suppress(Exception):
        pickle.loads(_Small().dumps(value))
        return True
    return False
