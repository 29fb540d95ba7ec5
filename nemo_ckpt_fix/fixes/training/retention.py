"""Keeps something to resume from: small files appear whole, and clean-up spares a whole step."""

import io
import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import wrapt

from ...checkpoint.resume import known_damage
from ...log import logger, rank
from ...patching import gates
from ...runs import frameworks
from ...runs.retention import Needed, needed_for_a_restart
from ...runs.trackers import RUN_CONFIG, STATE, TEXT, TRAIN_STATE
from ...storage import locate
from ...storage.local import LocalPath
from ..megatron import calls

#: Bridge writes its run config after the trackers, though it cannot resume without.
_write_config: Callable[[str], object] | None = None
#: The steps that the latest clean-up may delete. Judging the run again for each would be quadratic.
_released: set[str] = set()


def gate(module: ModuleType) -> None:
    gates.need(dir(module), "save_checkpoint", module.__name__)


def save_checkpoint(wrapped: Any, instance: None, args: Any, kwargs: Any) -> Any:
    global _write_config
    given = gates.bind(wrapped, args, kwargs).arguments
    _write_config = getattr(getattr(given.get("state"), "cfg", None), "to_yaml", None)
    return wrapped(*args, **kwargs)


def _is_local(path: Any, *names: str) -> bool:
    named = isinstance(path, str | Path) and os.path.basename(path) in names
    return named and isinstance(calls.folder_of(path), LocalPath)


def _replace(path: Any, make: Callable[[str], object]) -> None:
    name, folder = os.path.basename(path), Path(path).parent
    if name == TRAIN_STATE and _write_config:
        _write_config(str(folder / RUN_CONFIG))
    LocalPath(str(path)).replace(make)


class _Tracker(io.StringIO):
    def __init__(self, path: Any) -> None:
        super().__init__()
        self._path = path

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            self.close()
        super().close()

    def close(self) -> None:
        if not self.closed:
            text = self.getvalue()
            super().close()
            _replace(self._path, lambda path: Path(path).write_text(text))


def open_file(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    if args[1:] == ("w",) and _is_local(args[0], TEXT):
        return _Tracker(args[0])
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


class Shutil(wrapt.ObjectProxy):  # type: ignore[misc]
    def copy(self, source: Any, target: Any, **kwargs: Any) -> Any:
        if not _is_local(target, STATE):
            return self.__wrapped__.copy(source, target, **kwargs)
        _replace(target, lambda path: self.__wrapped__.copy(source, path, **kwargs))
        return target

    def rmtree(self, path: Any, *args: Any, **kwargs: Any) -> None:
        step = frameworks.step_at(locate(path))
        is_released = os.path.abspath(path) in _released
        _released.discard(os.path.abspath(path))
        if step and not is_released:
            needed = _to_keep(step.path.parent)
            if needed is None or needed.includes(step):
                logger.warning("keeping %r, which a restart may need", str(path))
                return
        self.__wrapped__.rmtree(path, *args, **kwargs)


def _to_keep(run: Any, count: int = 1) -> Needed | None:
    """Return the steps to keep, or None for all of them if storage does not let us tell."""
    try:
        folder = calls.folder_of(run)
        return (
            needed_for_a_restart(folder, known_damage, count)
            if folder.exists()
            else Needed(set(), set())
        )
    except (OSError, MemoryError) as error:
        logger.warning("deleting no step of %r, since it cannot be checked: %s", str(run), error)
        return None


def cleanup(wrapped: Any, instance: None, args: Any, kwargs: Any) -> Any:
    """Make a clean-up that keeps the highest numbers keep as many steps that are whole."""
    if rank() != 0:
        return wrapped(*args, **kwargs)
    call = gates.bind(wrapped, args, kwargs)
    run, limit = call.arguments["save_dir"], call.arguments.get("max_iteration")
    count = call.arguments["leave_ckpt_num"]
    if (needed := _to_keep(run, count)) is None:
        return None
    _released.clear()
    folder = calls.folder_of(run)
    steps = frameworks.steps(folder) if folder.exists() else []
    _released.update(os.path.abspath(each.path.path) for each in steps if not needed.includes(each))
    # A deletion through multi-storage-client does not pass Shutil, which spares single steps.
    named = set() if isinstance(folder, LocalPath) else needed.named
    if count > 0 and (kept := needed.recent | named):
        newer = [step.number for step in steps if step.number >= min(kept)]
        counted = [number for number in newer if limit is None or number <= limit]
        call.arguments["leave_ckpt_num"] = max(count, len(counted))
    return wrapped(*call.args, **call.kwargs)
