"""Makes verl's and NeMo-RL's lookups of their newest step pass over a damaged one."""

import torch.distributed as dist

from ...errors import combine
from ...patching.patch import Patch, wraps
from ...patching.wrappers import Call
from ...runs import frameworks, trackers
from ...runs.run import Run
from ...storage.paths import locate

VERL = Patch()
NEMO_RL = Patch()


@wraps("find_latest_ckpt_path", VERL, parameters="path")
def find_latest_ckpt_path(call: Call) -> object:
    if (path := call.first_argument) is None:
        return call.run()
    run = locate(path)
    Run.at(run).repair_trackers()
    try:
        found = call.run()
    except ValueError as error:
        tracker = str(run / trackers.TEXT)
        text = f"{tracker!r} names no step. `nemo-ckpt-fix resume --repair` rebuilds it"
        raise combine(text, (), [error]) from error
    if found is None:
        Run.at(run).warn_of_unused_steps()
    return _unless_damaged(found)


@wraps("CheckpointManager.get_latest_checkpoint_path", NEMO_RL)
def get_latest_checkpoint_path(call: Call) -> object:
    return _unless_damaged(call.run())


def _unless_damaged(found: str | None) -> str | None:
    newest = frameworks.step_at(locate(found)) if found else None
    if newest is None or not newest.path.is_dir():
        return found
    if newest.framework.pointer == "tracker" and not newest.path.listdir():
        return found  # As a mount looks that is not there.
    # verl's supervised trainer has no driver.
    is_rank = dist.is_initialized() and dist.get_world_size() > 1
    run = Run.at(newest.path.parent)
    step = run.choose_alone(newest) if is_rank else run.choose_for_workers(newest)
    return found if step == newest else str(step.path)
