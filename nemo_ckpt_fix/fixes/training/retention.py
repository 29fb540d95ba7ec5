"""Makes a framework's clean-up spare the steps that a restart may need."""

from types import ModuleType
from typing import Any, NamedTuple

import wrapt

from ...checkpoint.fallback import known_damage
from ...log import logger, rank, warn_once
from ...patching import gates
from ...runs import frameworks, trackers
from ...runs.frameworks import Step
from ...runs.retention import Needed, needed_for_a_restart
from ...storage.paths import StoragePath
from ..megatron import calls


class _Judged(NamedTuple):
    #: How many whole steps the clean-up is to leave.
    leave: int
    #: It holds for as long as the run's pointer stays here.
    pointer: trackers.Pointer | None
    #: None for every step.
    needed: Needed | None


#: By run, for its latest clean-up. Judging it again for each deleted step would be quadratic.
_judged: dict[StoragePath, _Judged] = {}


def gate(module: ModuleType) -> None:
    gates.need(dir(module), "shutil", module.__name__)


def _judge(run: StoragePath, leave: int) -> _Judged:
    pointer = needed = None
    try:
        pointer = trackers.pointer(trackers.read(run))
        needed = needed_for_a_restart(run, known_damage, leave) if run.exists() else None
    except (OSError, MemoryError) as error:
        logger.warning("deleting no step of %r, since it cannot be checked: %s", str(run), error)
    return _Judged(leave, pointer, needed)


def cleanup(wrapped: Any, instance: None, args: Any, kwargs: Any) -> Any:
    """Make a clean-up that keeps the highest numbers keep as many steps that are whole."""
    given = gates.bind(wrapped, args, kwargs).arguments
    run = calls.folder_of(given["save_dir"]).resolve()
    if rank() == 0:
        _judged[run] = _judge(run, given["leave_ckpt_num"])
    return wrapped(*args, **kwargs)


def remove_old_checkpoints(wrapped: Any, manager: Any, args: Any, kwargs: Any) -> Any:
    """Wrap NeMo-RL's clean-up. It keeps the highest step, which may be the damaged one."""
    run = calls.folder_of(manager.checkpoint_dir).resolve()
    _judged[run] = _judge(run, 1)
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
    try:
        judged = _judged.get(run) or _judge(run, 1)
        if judged.pointer != trackers.pointer(trackers.read(run)):
            judged = _judged[run] = _judge(run, judged.leave)
        return judged.needed is None or judged.needed.includes(step)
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
