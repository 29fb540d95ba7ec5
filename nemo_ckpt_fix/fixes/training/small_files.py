"""Makes the trackers and the other small files of Megatron-LM and Bridge appear whole."""

import io
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import wrapt

from ...patching.patch import Patch, replaces, wraps
from ...patching.wrappers import Call
from ...runs.parts import Parts
from ...runs.trackers import RUN_CONFIG, STATE, TEXT, TRAIN_STATE
from ...storage.local import LocalPath
from .. import context
from ..megatron import common
from . import retention

#: Older releases of Bridge write their run config after the trackers, but cannot resume without.
_write_config: Callable[[str], object] | None = None


MEGATRON_LM = Patch()
BRIDGE = Patch()
MEGATRON_LM_CONFIG = Patch()
BRIDGE_CONFIG = Patch()


@wraps("save_checkpoint", MEGATRON_LM, BRIDGE)
def save_checkpoint(call: Call) -> object:
    global _write_config
    given = call.arguments
    _write_config = getattr(getattr(given.get("state"), "cfg", None), "to_yaml", None)
    module = call.module
    with context.within(parts=_parts(module, is_bridge="state" in given)):
        return call.run()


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
    return named and isinstance(common.folder_of(path), LocalPath)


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


@wraps("open", MEGATRON_LM, BRIDGE)
@wraps("open_file", MEGATRON_LM, optional=True)
def open_file(call: Call) -> object:
    is_known = call.args[1:] == ("w",) and call.kwargs.keys() <= {"encoding", "errors", "newline"}
    if is_known and _is_local(call.args[0], TEXT):
        with suppress(OSError):  # With no temporary directory, it is written as on stock.
            return _Tracker(call.args[0], **call.kwargs)
    return call.run()


@wraps("ConfigContainerBase.to_yaml", MEGATRON_LM_CONFIG, optional=True)
@wraps("_ConfigContainerBase.to_yaml", BRIDGE_CONFIG, optional=True)
def to_yaml(call: Call) -> object:
    if call.args and _is_local(call.args[0], RUN_CONFIG):
        _replace(call.args[0], lambda path: call.replacing(call.args[0], path).run())
        return None
    return call.run()


@replaces("maybe_msc", MEGATRON_LM, optional=True)
class Opener(wrapt.ObjectProxy):  # type: ignore[misc]
    """Takes the place of maybe_msc, through which Megatron-LM opens its tracker."""

    def open(self, *args: object, **kwargs: object) -> Any:
        return open_file(Call(self.__wrapped__.open, None, args, kwargs))


@replaces("torch", MEGATRON_LM, BRIDGE, optional=True)
class Torch(wrapt.ObjectProxy):  # type: ignore[misc]
    def save(self, *args: object, **kwargs: object) -> Any:
        if len(args) == 2 and _is_local(args[1], TRAIN_STATE, STATE):
            data = io.BytesIO()
            self.__wrapped__.save(args[0], data, **kwargs)
            return _replace(args[1], lambda path: Path(path).write_bytes(data.getvalue()))
        return self.__wrapped__.save(*args, **kwargs)


@replaces("shutil", MEGATRON_LM, BRIDGE, optional=True)
class Shutil(retention.Shutil):
    def copy(self, source: Any, target: Any, **kwargs: object) -> Any:
        if not _is_local(target, STATE):
            return self.__wrapped__.copy(source, target, **kwargs)
        _replace(target, lambda path: self.__wrapped__.copy(source, path, **kwargs))
        return target
