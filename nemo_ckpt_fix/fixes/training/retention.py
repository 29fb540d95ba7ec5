"""Makes a framework's clean-up spare the steps that a restart may need."""

import wrapt

from ...checkpoint.save import in_flight
from ...log import warn_once
from ...patching.patch import Patch, replaces, wraps
from ...patching.wrappers import Call
from ...runs import frameworks
from ...runs.run import Run
from ..megatron import common

MEGATRON = Patch()
NEMO_RL = Patch()


@wraps("cleanup_old_non_persistent_checkpoint", MEGATRON, optional=True)
def cleanup(call: Call) -> object:
    """Make a clean-up that keeps the highest numbers keep as many steps that are whole."""
    given = call.arguments
    Run.at(common.folder_of(given["save_dir"])).begin_clean_up(given["leave_ckpt_num"])
    return call.run()


@wraps("CheckpointManager.remove_old_checkpoints", NEMO_RL)
def remove_old_checkpoints(call: Call) -> object:
    """Wrap NeMo-RL's clean-up. It keeps the highest step, which may be the damaged one."""
    Run.at(common.folder_of(call.instance.checkpoint_dir)).begin_clean_up(1)
    return call.run()


def delete_spared(run: object) -> None:
    """Delete the steps that were spared earlier, and that no restart needs any more."""
    try:
        Run.at(common.folder_of(run)).delete_spared(in_flight)
    except (OSError, MemoryError) as error:
        warn_once("the spared steps of %r stay for now: %s", str(run), error)


def is_spared(path: object) -> bool:
    """Say whether that folder is a step which must not be deleted yet."""
    folder = common.folder_of(path)
    step = frameworks.step_at(folder.parent.resolve() / folder.name)
    if step is None or not Run.at(step.path.parent).keeps(step):
        return False
    warn_once("keeping %r, which a restart may need", str(path))
    return True


@replaces("shutil", NEMO_RL)
class Shutil(wrapt.ObjectProxy):  # type: ignore[misc]
    def rmtree(self, path: object, *args: object, **kwargs: object) -> None:
        if not is_spared(path):
            self.__wrapped__.rmtree(path, *args, **kwargs)


class _Client(wrapt.ObjectProxy):  # type: ignore[misc]
    def delete(self, path: object, *args: object, **kwargs: object) -> None:
        if not is_spared(path):
            self.__wrapped__.delete(path, *args, **kwargs)


@replaces("MultiStorageClientFeature", MEGATRON, optional=True)
class ClientFeature(wrapt.ObjectProxy):  # type: ignore[misc]
    """Takes the place of MultiStorageClientFeature.

    While that is on, Bridge deletes through the client.
    """

    def import_package(self) -> object:
        return _Client(self.__wrapped__.import_package())
