"""Bridge's pretrain(): saved, harmed and started again, against an unbroken run's losses."""

import json
import math
import os
import shutil
import signal

import pytest
import torch
import torch.distributed as dist

from nemo_ckpt_fix.runs import trackers
from rig import answers, damage, faults, kinds, launch, mcore, values
from rig.real_bridge import ON_GPU, pretrain
from rig.training import step_folder, steps_in

BACKEND = "nccl" if ON_GPU else "gloo"
ASYNC = {"async_save": True}


def start(run, steps, *, patched=True, env=None, settings=None, hang_after=30, **options):
    def on_rank(_):
        mcore.fork_the_manager()
        if str(run).startswith("msc://"):
            mcore.MSC.enable()
        return pretrain(run, steps, **options)

    return launch(
        on_rank, patched=patched, backend=BACKEND, hang_after=hang_after, env=env, settings=settings
    )


def losses(*args, **kwargs):
    return values(start(*args, **kwargs))[0]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return losses(tmp_path_factory.mktemp("unbroken"), 10, patched=False)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """By a job that was killed at step 7."""

    def kill(step, _):
        if step == 7:
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)

    path = tmp_path_factory.mktemp("saved")
    outcomes = start(path, 10, after_step=kill)
    # Over NCCL, the first to die may leave the other in that barrier.
    endings = [["died", "died"], *[["died", "hung"]] * ON_GPU]
    assert sorted(kinds(outcomes)) in endings, outcomes[0].log[-4000:]
    assert steps_in(path) == [2, 4, 6]
    return path


@pytest.fixture
def run(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "run")


@pytest.fixture
def since(unbroken):
    """The losses of a run that resumes from one step and goes on to another."""
    return lambda first, last: {step: unbroken[step] for step in range(first + 1, last + 1)}


def on_stock(run, steps, **options):
    """What a copy of the run gives there: its losses, or its error."""
    copy = shutil.copytree(run, run.with_name("stock"), dirs_exist_ok=True)
    return start(copy, steps, patched=False, hang_after=5, **options)[0].value


HARMS = {
    "zeroed weights": lambda step: damage.zero(step, damage.largest_key(step, "decoder")),
    "empty config": lambda step: (step / trackers.RUN_CONFIG).write_text(""),
    "no config": lambda step: (step / trackers.RUN_CONFIG).unlink(),
    "no train state": lambda step: (step / trackers.TRAIN_STATE).unlink(),
    "unsealed, no config": lambda step: (
        damage.unseal(step),
        (step / trackers.RUN_CONFIG).unlink(),
    ),
}


@pytest.mark.parametrize("harm", HARMS)
def test_a_damaged_step_is_passed_over_in_the_same_start(run, since, harm):
    HARMS[harm](step_folder(run, 6))
    assert on_stock(run, 8) not in (since(6, 8), since(4, 8))
    assert answers(run) == [str(step_folder(run, 4))] * 2
    outcomes = start(run, 8, **ASYNC)
    assert values(outcomes)[0] == since(4, 8) and "RESUMING FROM STEP 4," in outcomes[0].log
    assert losses(run, 10, patched=False) == since(8, 10)


def test_a_run_config_with_other_sections_and_a_persons_last_line_is_not_cut(run, since):
    config = step_folder(run, 6) / trackers.RUN_CONFIG
    edited = config.read_text().replace("\ntrain:", "\ntrainer:") + "my-note: 'kept'  # by hand"
    config.write_text(edited)
    assert answers(run) == [str(step_folder(run, 6))] * 2
    assert on_stock(run, 8) == losses(run, 8) == since(6, 8)


def test_an_edit_of_the_tracker_that_bridge_does_not_read(run, since):
    (run / trackers.TEXT).write_text("2")
    assert answers(run) == [str(step_folder(run, 6))] * 2
    assert on_stock(run, 8) == since(6, 8)
    outcomes = start(run, 8)
    assert values(outcomes)[0] == since(6, 8) and "Bridge goes by" in outcomes[0].log


def test_whole_steps_and_no_tracker(run, since):
    for name in (trackers.TEXT, trackers.STATE):
        (run / name).unlink()
    assert on_stock(run, 2) == since(0, 2)
    outcomes = start(run, 2)
    assert values(outcomes)[0] == since(0, 2) and outcomes[0].log.count("NOT RESUMING FROM") == 1


@pytest.fixture(params=["disk", "bucket"])
def place(request, run):
    """How a job names the run, and the variables that it needs for that."""
    if request.param == "disk":
        return run, {}
    if not mcore.MSC:
        pytest.skip("needs multi-storage-client")
    provider = {"type": "file", "options": {"base_path": str(run.parent)}}
    profiles = {"profiles": {"store": {"storage_provider": provider}}}
    (run.parent / "msc.json").write_text(json.dumps(profiles))
    return f"msc://store/{run.name}", {"MSC_CONFIG": run.parent / "msc.json"}


def test_clean_up_after_a_fallback_keeps_whole_steps(run, place, since):
    name, env = place
    damage.cut(step_folder(run, 6))
    stock = shutil.copytree(run, run.with_name("stock"))
    losses(stock, 5, patched=False, ckpt_step=4, most_recent_k=2)
    assert losses(name, 5, env=env, most_recent_k=2) == since(4, 5)
    assert (steps_in(stock), steps_in(run)) == ([5, 6], [4, 5, 6])
    assert losses(name, 10, env=env, most_recent_k=2) == since(5, 10)
    assert steps_in(run) == [8, 10]


def poison_at(when):
    def poison(step, context):
        if step == when and dist.get_rank() == 1:
            with torch.no_grad():
                list(context.model[0].parameters())[-1].view(-1)[3] = math.nan

    return poison


def test_a_step_with_nan_neither_replaces_the_last_good_one_nor_is_resumed(run, place, since):
    name, env = place
    options = {"after_step": poison_at(8), "save_retain_interval": 100}
    stock = shutil.copytree(run, run.with_name("stock"))
    losses(stock, 8, patched=False, **options)
    outcomes = start(name, 8, env=env, **options)
    assert values(outcomes)[0] == since(6, 8) and outcomes[0].log.count("HOLDS NaN") == 1
    assert (steps_in(stock), steps_in(run)) == ([2, 4, 8], [2, 4, 6, 8])
    assert losses(name, 10, env=env) == since(6, 10)


def test_the_step_that_the_user_names_beats_a_newer_non_persistent_one(run, since):
    options = {"non_persistent_ckpt_type": "global", "non_persistent_save_interval": 7}
    losses(run, 7, **options | {"save_interval": 100})
    assert losses(run, 6, ckpt_step=4, **options) == since(4, 6)


def raise_at_step_9(on):
    def fail(step, _):
        if step == 9 and dist.get_rank() in on:
            raise ValueError("a bad batch")

    return fail


def with_slow_storage(run, after_step):
    """The save of step 8 is still in flight at step 9."""

    def then(step, context):
        if step == 7:
            then.hold = faults.Hold(run)
        if step == 9:
            then.hold.release()
        after_step(step, context)

    return then


def test_a_save_in_flight_outlives_an_error_on_every_rank(run, since):
    fail = with_slow_storage(run, raise_at_step_9({0, 1}))
    dropped = shutil.copytree(run, run.with_name("dropped"))
    control = start(
        dropped, 10, after_step=with_slow_storage(dropped, raise_at_step_9({0, 1})),
        settings={"disable": "finish_at_exit"}, **ASYNC,
    )  # fmt: skip
    assert control[0].log.count("has aborted its save") == 1
    assert [each.value for each in start(run, 10, after_step=fail, **ASYNC)] == [
        "ValueError: a bad batch"
    ] * 2
    assert losses(dropped, 10, patched=False) == since(6, 10)
    assert losses(run, 10, patched=False) == since(8, 10)


def test_a_save_in_flight_is_given_up_aloud_if_a_rank_does_not_come(run, since):
    def fail(step, _):
        if step == 9:
            if dist.get_rank() == 0:
                raise ValueError("a bad batch")
            signal.pause()

    first, _ = start(
        run, 10, after_step=with_slow_storage(run, fail), settings={"timeout": 2}, hang_after=1,
        **ASYNC,
    )  # fmt: skip
    assert first.value == "ValueError: a bad batch"
    assert first.log.count("gave up on the saves in flight") == 1
    assert losses(run, 10, patched=False) == since(6, 10)


def quantized(configuration):
    import modelopt.torch.quantization as quantization

    def quantize(chunks):
        # On a GPU, a quantizer would first compile its kernel, which takes over a minute.
        rules = [{"quantizer_name": "*", "enable": not ON_GPU}]
        return [
            quantization.quantize(each, {"quant_cfg": rules, "algorithm": None}) for each in chunks
        ]

    configuration.model.register_pre_wrap_hook(quantize)


def restoring(configuration):
    configuration.model.restore_modelopt_state = True


@pytest.mark.parametrize("part", ["modelopt_state", "."])
def test_modelopt_reads_the_step_before_the_load_does(tmp_path, part):
    unbroken = losses(run := tmp_path / "run", 6, change=quantized)
    damage.cut_file(step_folder(run, 6) / part / "__0_0.distcp")
    stock = start(run, 6, patched=False, change=restoring, hang_after=5)
    assert "raised" in kinds(stock)
    outcomes = start(run, 6, change=restoring)
    assert values(outcomes)[0] == {step: unbroken[step] for step in (5, 6)}
    assert outcomes[0].log.count("RESUMING FROM STEP 4,") == 1
