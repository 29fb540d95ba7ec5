"""Lets Megatron-LM's and Megatron-Bridge's load_checkpoint fall back to an earlier step."""

import os
import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch.distributed as dist

from ...checkpoint.resume import NO_STEP, Resume
from ...errors import CheckpointError, combine
from ...log import rank
from ...patching.patch import Patch, wraps
from ...patching.wrappers import Call, innermost
from ...runs import trackers
from ...runs.run import Run
from ...runs.trackers import Pointer
from ...storage.paths import StoragePath
from .. import context
from ..megatron import common

# Whatever optional function a tree lacks, it then resumes as on stock.
MEGATRON_LM = Patch()
BRIDGE = Patch()
BRIDGE_SETUP = Patch()


def configuration(function: Any, given: dict[str, Any]) -> Any:
    """Return the job's checkpoint settings.

    Megatron-LM has moved them from its arguments to a config.
    """
    if hasattr(given.get("state"), "cfg"):
        return given["state"].cfg.checkpoint
    module = sys.modules[innermost(function).__module__]
    if "args" not in given and hasattr(module, "resolve_checkpoint_load_dir"):
        return module.get_run_config().checkpoint
    return given["args"] if "args" in given else module.get_args()


def _only_evaluates(function: Any, given: dict[str, Any], config: Any) -> bool:
    container = getattr(given.get("state"), "cfg", None)
    if container is None and not hasattr(config, "skip_train"):
        container = getattr(sys.modules[innermost(function).__module__], "get_run_config", object)()
    sections = config, getattr(container, "train", None), getattr(container, "validation", None)
    return any(getattr(section, "skip_train", False) for section in sections)


def own_runs(function: Any, given: dict[str, Any]) -> set[StoragePath]:
    """Return the runs that this job may fall back in.

    There are none for a fine-tune, an evaluation, a named step, or a job that does not load from
    where it saves.
    """
    config = configuration(function, given)
    save, load = (getattr(config, name, None) for name in ("save", "load"))
    if not (save and load) or common.folder_of(save).resolve() != common.folder_of(load).resolve():
        return set()
    passed = (
        isinstance(given.get(name), int | str | Path) and given[name]
        for name in ("finetune", "ckpt_step", "load_dir")
    )
    named = getattr(config, "finetune", False) or getattr(config, "ckpt_step", None) is not None
    if (
        named
        or any(passed)
        or given.get("load_arg", "load") != "load"
        or _only_evaluates(function, given, config)
    ):
        return set()
    non_persistent = getattr(config, "non_persistent_global_ckpt_dir", None)
    folders = save, non_persistent or os.path.join(save, trackers.NON_PERSISTENT)
    return {common.folder_of(each).resolve() for each in folders}


def _warn_if_no_tracker(runs: Collection[StoragePath]) -> None:
    with suppress(OSError):
        if rank() == 0:
            for run in sorted(runs):
                if not trackers.read(run):
                    Run.at(run).warn_of_unused_steps()


@wraps("setup", BRIDGE_SETUP, parameters="state")
def setup(call: Call) -> object:
    """Wrap Bridge's set-up, which builds the model, and without a tracker never asks for a load."""
    runs = own_runs(call.function, call.arguments)
    _warn_if_no_tracker(runs)
    with context.within(own_runs=runs):
        return call.run()


@wraps("load_checkpoint", MEGATRON_LM, BRIDGE)
@wraps("load_args_from_checkpoint", MEGATRON_LM, optional=True)
def load_checkpoint(call: Call) -> object:
    given = call.arguments
    runs = own_runs(call.function, given)
    # With a group of its own, only some of the ranks may be here.
    if not runs or context.get().resume or given.get("checkpoint_group") is not None:
        return call.run()
    _warn_if_no_tracker(runs)
    resume = Resume(runs, common.own_errors(), common.folder_of)
    # The arguments are read first, and the load that follows says what was skipped.
    with context.within(resume=resume):
        return resume.run(call.run, quietly="args" in given)


@wraps("_load_base_checkpoint", MEGATRON_LM, BRIDGE, optional=True)
def load_base_checkpoint(call: Call) -> object:
    resume = context.get().resume
    if resume is None:
        return call.run()
    try:
        with context.within(are_all_ranks_loading=True):
            result = call.run()
    except SystemExit:  # From --exit-on-missing-checkpoint.
        resume.refuse_to_start_afresh()
        raise
    except CheckpointError as error:
        if not isinstance(error, dist.DistBackendError | TimeoutError):
            resume.note_shared_error(error)
        raise
    if result[0] is None:
        resume.refuse_to_start_afresh()
    return result


@wraps("_get_checkpoint_format", MEGATRON_LM, BRIDGE, optional=True)
def get_checkpoint_format(call: Call) -> object:
    """Wrap the first look at the chosen step, which another job may be deleting."""
    resume = context.get().resume
    if resume is None or not context.get().are_all_ranks_loading:
        return call.run()
    what = f"opening {str(call.first_argument)!r}"
    return resume.together(what, call.run)


def _answer(run: Any, ask: Callable[[], Any], shape: tuple[object, ...] = ()) -> Any:
    """Return upstream's answer, which begins with a step and a release flag, or an earlier step.

    `shape` is what follows those two, for when a garbled tracker keeps upstream from answering.
    """
    resume = context.get().resume
    if resume is None or context.get().is_finding_step or not resume.owns(run):
        return ask()

    def pointer() -> Pointer:
        nonlocal shape
        with context.within(is_finding_step=True):
            step, release, *rest = ask()
        shape = tuple(rest)
        return Pointer(step, release)

    return (*resume.step(str(run), pointer), *shape)


@wraps("read_metadata", MEGATRON_LM, BRIDGE, optional=True)
def read_metadata(call: Call) -> object:
    tracker = call.first_argument

    def ask() -> Any:
        try:
            return call.run()
        except SystemExit as ending:
            if ending.code:
                raise
        raise combine(
            f"{str(tracker)!r} is empty or garbled. `nemo-ckpt-fix resume --repair` rebuilds it"
        )

    return _answer(os.path.dirname(tracker), ask)


@wraps("_resolve_load_iteration", MEGATRON_LM, optional=True)
@wraps("_resolve_checkpoint_iteration", BRIDGE, optional=True)
def resolve_iteration(call: Call) -> object:
    run = call.arguments["load_dir"]
    # Megatron-LM's also names the tracker, for its messages.
    names_it = run and call.function.__name__ == "_resolve_load_iteration"
    shape = (os.path.join(run, trackers.TEXT),) if names_it else ()
    return _answer(run, call.run, shape)


@wraps("_get_non_persistent_iteration", MEGATRON_LM, BRIDGE, optional=True)
def non_persistent_iteration(call: Call) -> object:
    """Return the non-persistent step to load: none that is damaged, or not the one asked for."""
    run, config, *_ = call.arguments.values()
    if config == "global":  # Bridge gives only the kind, and does not ask read_metadata.
        return _answer(run, lambda: (call.run(), False))[0]
    step, named = call.run(), getattr(config, "ckpt_step", None)
    return NO_STEP if named and step != named else step
