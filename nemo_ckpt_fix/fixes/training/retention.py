"""Makes a framework's clean-up spare the steps that a restart may need."""

from types import ModuleType
from typing import Any

import wrapt

from ...checkpoint.fallback import known_damage
from ...log import logger, rank, warn_once
from ...patching import gates
from ...runs import frameworks
from ...runs.frameworks import Step
from ...runs.retention import Needed, needed_for_a_restart
from ...storage.paths import StoragePath
from ..megatron import calls

#: By run, what its latest clean-up has to keep, or None for every step. Judging the run again
#: for each step that it deletes would be quadratic.
_needed: dict[StoragePath, Needed | None] = {}


def gate(module: ModuleType) -> None:
    gates.need(dir(module), "shutil", module.__name__)


def _judge(run: StoragePath, count: int) -> Needed | None:
    try:
        return needed_for_a_restart(run, known_damage, count) if run.exists() else None
    except (OSError, MemoryError) as error:
        logger.warning("deleting no step of %r, since it cannot be checked: %s", str(run), error)
        return None


def cleanup(wrapped: Any, instance: None, args: Any, kwargs: Any) -> Any:
    """Make a clean-up that keeps the highest numbers keep as many steps that are whole."""
    given = gates.bind(wrapped, args, kwargs).arguments
    run = calls.folder_of(given["save_dir"]).resolve()
    if rank() == 0:
        _needed[run] = _judge(run, given["leave_ckpt_num"])
    return wrapped(*args, **kwargs)


def remove_old_checkpoints(wrapped: Any, manager: Any, args: Any, kwargs: Any) -> Any:
    """Wrap NeMo-RL's clean-up. It keeps the highest step, which may be the damaged one."""
    run = calls.folder_of(manager.checkpoint_dir).resolve()
    _needed[run] = _judge(run, 1)
    return wrapped(*args, **kwargs)


def is_spared(path: object) -> bool:
    """Whether that folder is a step which must not be deleted yet."""
    folder = calls.folder_of(path)
    step = frameworks.step_at(folder.parent.resolve() / folder.name)
    if step is None or not _is_needed(step):
        return False
    warn_once("keeping %r, which a restart may need", str(path))
    return True


def _is_needed(step: Step) -> bool:
    run = step.path.parent
    judged = dict(_needed)  # Clean-up may run on a thread.
    needed = judged[run] if run in judged else _judge(run, 1)
    try:
        return needed is None or needed.includes(step)
    except OSError:
        return True


class Shutil(wrapt.ObjectProxy):  # type: ignore[misc]
    def rmtree(self, path: Any, *args: Any, **kwargs: Any) -> None:
        if not is_spared(path):
            self.__wrapped__.rmtree(path, *args, **kwargs)


class _Client(wrapt.ObjectProxy):  # type: ignore[misc]
    def delete(self, path: Any, *args: Any, **kwargs: Any) -> None:
        if not is_spared(path):
            self.__wrapped__.delete(path, *args, **kwargs)


class ClientFeature(wrapt.ObjectProxy):  # type: ignore[misc]
    """For MultiStorageClientFeature. While it is on, Bridge deletes through the client."""

    def import_package(self) -> Any:
        return _Client(self.__wrapped__.import_package())
