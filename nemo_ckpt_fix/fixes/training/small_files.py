"""Makes the trackers and the other small files of Megatron-LM and Bridge appear whole."""

import io
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import wrapt

from ...checkpoint import sealing
from ...patching import gates
from ...runs.frameworks import Parts
from ...runs.trackers import RUN_CONFIG, STATE, TEXT, TRAIN_STATE
from ...storage.local import LocalPath
from ...undo import interruptible, setting
from ..megatron import calls
from . import retention

#: Older releases of Bridge write their run config after the trackers, but cannot resume without.
_write_config: Callable[[str], object] | None = None


def gate(module: ModuleType) -> None:
    gates.need(dir(module), "save_checkpoint", module.__name__)


@interruptible
def save_checkpoint(wrapped: Any, instance: None, args: Any, kwargs: Any) -> Any:
    global _write_config
    given = gates.bind(wrapped, args, kwargs).arguments
    _write_config = getattr(getattr(given.get("state"), "cfg", None), "to_yaml", None)
    module = sys.modules[gates.innermost(wrapped).__module__]
    with setting(sealing.parts, _parts(module, is_bridge="state" in given)):
        return wrapped(*args, **kwargs)


def _parts(module: ModuleType, *, is_bridge: bool) -> Parts:
    """List the files that this release reads beside the checkpoint, and whether it needs each."""
    if is_bridge:
        return {TRAIN_STATE: True, RUN_CONFIG: True}
    # Without its train state a step loads, but with its counts of samples at 0.
    reads_it = hasattr(module, "read_train_state") and hasattr(module, "get_train_state")
    if reads_it and module.get_train_state() is not None:
        return {TRAIN_STATE: True, RUN_CONFIG: False}
    return {RUN_CONFIG: False}


def _is_local(path: Any, *names: str) -> bool:
    named = isinstance(path, str | Path) and os.path.basename(path) in names
    return named and isinstance(calls.folder_of(path), LocalPath)


def _replace(path: Any, make: Callable[[str], object]) -> None:
    name, folder = os.path.basename(path), Path(path).parent
    if name == TRAIN_STATE and _write_config:
        _write_config(str(folder / RUN_CONFIG))
    LocalPath(str(path)).replace(make)


class _Tracker(io.TextIOWrapper):
    """A real file without a name, whose text takes the tracker's place when it is closed."""

    def __init__(self, path: Any, **options: Any) -> None:
        super().__init__(tempfile.TemporaryFile(), **options)  # noqa: SIM115
        self._path = path

    @property
    def name(self) -> Any:
        return os.fspath(self._path)

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            self.close()
        super().close()

    def close(self) -> None:
        if not self.closed:
            self.seek(0)
            text = self.buffer.read()
            super().close()
            _replace(self._path, lambda path: Path(path).write_bytes(text))
            retention.delete_spared(Path(self._path).parent)


def open_file(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    is_known = args[1:] == ("w",) and kwargs.keys() <= {"encoding", "errors", "newline"}
    if is_known and _is_local(args[0], TEXT):
        with suppress(OSError):  # With no temporary directory, it is written as on stock.
            return _Tracker(args[0], **kwargs)
    return wrapped(*args, **kwargs)


def to_yaml(wrapped: Any, config: Any, args: Any, kwargs: Any) -> Any:
    if args and _is_local(args[0], RUN_CONFIG):
        return _replace(args[0], lambda path: wrapped(path, *args[1:], **kwargs))
    return wrapped(*args, **kwargs)


class Opener(wrapt.ObjectProxy):  # type: ignore[misc]
    """For maybe_msc."""

    def open(self, *args: Any, **kwargs: Any) -> Any:
        return open_file(self.__wrapped__.open, None, args, kwargs)


class Torch(wrapt.ObjectProxy):  # type: ignore[misc]
    def save(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 2 and _is_local(args[1], TRAIN_STATE, STATE):
            data = io.BytesIO()
            self.__wrapped__.save(args[0], data, **kwargs)
            return _replace(args[1], lambda path: Path(path).write_bytes(data.getvalue()))
        return self.__wrapped__.save(*args, **kwargs)


class Shutil(retention.Shutil):
    def copy(self, source: Any, target: Any, **kwargs: Any) -> Any:
        if not _is_local(target, STATE):
            return self.__wrapped__.copy(source, target, **kwargs)
        _replace(target, lambda path: self.__wrapped__.copy(source, path, **kwargs))
        return target
