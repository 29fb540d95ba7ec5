"""Chooses a run's step for ModelOpt, which reads it once, long before load_checkpoint is called.

So the step is chosen then, and with all of its data checked: there will be no second try.
"""

from pathlib import Path

import torch.distributed as dist

from ...checkpoint.resume import Resume
from ...patching.patch import Patch, wraps
from ...patching.wrappers import Call
from ...runs import frameworks, trackers
from ...runs.parts import MODELOPT
from .. import context
from ..megatron import common
from . import resume as resuming

MEGATRON_LM = Patch()
BRIDGE = Patch()


@wraps("get_sharded_load_dir", MEGATRON_LM, optional=True)
def get_sharded_load_dir(call: Call) -> object:
    from megatron.training import checkpointing

    run = call.first_argument
    own_runs = resuming.own_runs(checkpointing.load_checkpoint, {})
    step = _checked_step(run, Resume(own_runs, common.own_errors(), common.folder_of))
    return (Path(step), "") if step else call.run()


@wraps("_get_modelopt_checkpoint_path", BRIDGE, optional=True)
def get_modelopt_checkpoint_path(call: Call) -> object:
    run = call.first_argument
    resume = Resume(context.get().own_runs, common.own_errors(), common.folder_of)
    return _checked_step(run, resume) or call.run()


def _checked_step(run: object, resume: Resume) -> str | None:
    """Return the step that a run with ModelOpt's state is to resume from. A collective, if so."""
    if not (dist.is_initialized() and resume.owns(str(run))):
        return None
    folder = common.folder_of(run).resolve()
    found = trackers.read(folder)
    newest = frameworks.up_to(folder, trackers.pointer(found))[:1] if found else []
    if not any((step.path / MODELOPT).is_dir() for step in newest):
        return None
    step = resume.checked_step(str(run), newest[0].pointer)
    return str(folder / step.folder_name) if step.step >= 0 and not step.release else None
