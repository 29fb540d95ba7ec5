"""Makes a framework's clean-up spare the steps that a restart may need."""

import threading
from contextlib import suppress
from typing import Any

import wrapt

from ...checkpoint.fallback import known_damage
from ...checkpoint.transaction import in_flight
from ...log import logger, warn_once
from ...patching.patch import Patch, replaces, wraps
from ...patching.wrappers import Call
from ...runs import frameworks, spared, trackers
from ...runs.frameworks import Step
from ...runs.retention import Retention
from ...storage.paths import StoragePath
from ..megatron import calls

MEGATRON, NEMO_RL = Patch(), Patch()


class _CleanUp:
    """The clean-up of one run. A framework may ask from several threads."""

    def __init__(self, run: StoragePath) -> None:
        self._run, self._lock = run, threading.Lock()
        #: How many whole steps to leave, if the framework asks again at each save. Or else 0.
        self._leave = 0
        #: Judging the run again for each deleted step would be quadratic.
        self._retention: Retention | None = None

    def begin(self, leave: int) -> None:
        with self._lock:
            self._leave, self._retention = max(leave, 1), None

    def spares(self, step: Step) -> bool:
        with self._lock:
            try:
                if self._retention is None or self._retention.trackers != trackers.read(self._run):
                    self._retention = Retention(self._run, known_damage, self._leave or 1)
                is_needed = self._retention.needs(step)
            except (OSError, MemoryError) as error:
                warn_once("%r cannot be checked: %s", str(self._run), error)
                self._retention, is_needed = None, True
            with suppress(OSError):
                if is_needed and self._is_to_note(step):
                    spared.note(step, self._leave or 1)
            return is_needed

    def _is_to_note(self, step: Step) -> bool:
        """Say whether we may have to delete it ourselves.

        Not so the pointer's step, if the framework will ask again and delete it on its own thread.
        """
        pointer = trackers.pointer(trackers.read(self._run))
        is_named = pointer is not None and step.number == pointer.step
        return step.framework == frameworks.MEGATRON and not (is_named and self._leave)

    def delete_spared(self) -> None:
        with self._lock:
            for step, leave in spared.in_run(self._run):
                retention = Retention(self._run, known_damage, leave)
                # An abandoned step is deleted only here, and not in spares(). That runs on the
                # framework's own thread, where this job could begin to save over it meanwhile.
                is_abandoned = retention.has_gone_back_from(step) and not in_flight(step.path)
                if is_abandoned or not retention.needs(step):
                    spared.delete(step)
                    logger.info("deleted %r, which no restart needs any more", str(step.path))


_clean_ups: dict[StoragePath, _CleanUp] = {}


def _clean_up_of(run: object) -> _CleanUp:
    folder = calls.folder_of(run).resolve()
    return _clean_ups.setdefault(folder, _CleanUp(folder))


@wraps("cleanup_old_non_persistent_checkpoint", MEGATRON, optional=True)
def cleanup(call: Call) -> object:
    """Make a clean-up that keeps the highest numbers keep as many steps that are whole."""
    given = call.arguments
    _clean_up_of(given["save_dir"]).begin(given["leave_ckpt_num"])
    return call.run()


@wraps("CheckpointManager.remove_old_checkpoints", NEMO_RL)
def remove_old_checkpoints(call: Call) -> object:
    """Wrap NeMo-RL's clean-up. It keeps the highest step, which may be the damaged one."""
    manager = call.instance
    _clean_up_of(manager.checkpoint_dir).begin(1)
    return call.run()


def delete_spared(run: object) -> None:
    """Delete the steps that were spared earlier, and that no restart needs any more."""
    try:
        _clean_up_of(run).delete_spared()
    except (OSError, MemoryError) as error:
        warn_once("the spared steps of %r stay for now: %s", str(run), error)


def is_spared(path: object) -> bool:
    """Say whether that folder is a step which must not be deleted yet."""
    folder = calls.folder_of(path)
    step = frameworks.step_at(folder.parent.resolve() / folder.name)
    if step is None or not _clean_up_of(step.path.parent).spares(step):
        return False
    warn_once("keeping %r, which a restart may need", str(path))
    return True


@replaces("shutil", NEMO_RL)
class Shutil(wrapt.ObjectProxy):  # type: ignore[misc]
    def rmtree(self, path: Any, *args: Any, **kwargs: Any) -> None:
        if not is_spared(path):
            self.__wrapped__.rmtree(path, *args, **kwargs)


class _Client(wrapt.ObjectProxy):  # type: ignore[misc]
    def delete(self, path: Any, *args: Any, **kwargs: Any) -> None:
        if not is_spared(path):
            self.__wrapped__.delete(path, *args, **kwargs)


@replaces("MultiStorageClientFeature", MEGATRON, optional=True)
class ClientFeature(wrapt.ObjectProxy):  # type: ignore[misc]
    """For MultiStorageClientFeature. While it is on, Bridge deletes through the client."""

    def import_package(self) -> Any:
        return _Client(self.__wrapped__.import_package())
