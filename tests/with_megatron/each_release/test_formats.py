"""Megatron-LM's own save_checkpoint and load_checkpoint, in the formats other than torch_dist."""

import json

import pytest

from rig import damage, launch, mcore, run, values
from rig.mcore import on_stock
from rig.training import Job, step_folder, with_local_checkpoints


class Optimizer:
    """torch_dcp insists on one, and on a scheduler."""

    is_stub_optimizer, param_groups = False, ()

    def state_dict(self, **_):
        return {"lr": 0.1}

    def load_state_dict(self, state): ...


def in_torchs_format(folder, *flags):
    job = Job(folder, *flags)
    job.config.ckpt_format = "torch_dcp"
    job.config.save_rng, job.config.no_save_rng = True, False  # It always loads that too.
    job.optimizer = job.scheduler = Optimizer()
    job.model.state_dict_for_save_checkpoint = job.model.state_dict
    return job


@pytest.mark.parametrize("flags", [(), ("--async-save", "--use-persistent-ckpt-worker")])
def test_a_damaged_step_in_torchs_format_is_passed_over(tmp_path, flags):
    def train(_):
        job = in_torchs_format(tmp_path, *flags)
        for step in (10, 20):
            job.save(step)
            job.finalize()

    def resume(_):
        return in_torchs_format(tmp_path).load()

    run(train)
    assert values(on_stock(resume, hang_after=20)) == run(resume) == [20, 20]
    damage.zero(step_folder(tmp_path, 20), "model.a")
    assert "wrong" in values(on_stock(resume, hang_after=20))
    outcomes = launch(resume)
    assert values(outcomes) == [10, 10] and "RESUMING FROM STEP 10," in outcomes[0].log


@pytest.mark.parametrize("persistent", [True, False])
def test_a_damaged_local_checkpoint_is_passed_over_for_the_persistent_step(tmp_path, persistent):
    def train(_):
        job, options = with_local_checkpoints(tmp_path)
        if persistent:
            job.save(10, **options)
        job.save(15, non_persistent_ckpt=True, **options)

    def resume(_):
        job, options = with_local_checkpoints(tmp_path)
        return job.load(**options)

    run(train)
    assert run(resume) == [15, 15]
    damage.flip_in(tmp_path / "l/1", b"\x00\x00\x70\x41" * 64)
    assert values(on_stock(resume, hang_after=20)) == [15, "wrong"]
    outcomes = launch(resume)
    if persistent:
        assert values(outcomes) == [10, 10] and "RESUMING FROM STEP 10," in outcomes[0].log
    else:
        assert all("will not start afresh" in each.value for each in outcomes)


def test_a_run_that_resumed_from_a_local_checkpoint_still_has_its_ancestors(tmp_path):
    def first(_):
        job, options = with_local_checkpoints(tmp_path)
        job.save(10, **options)
        job.save(15, non_persistent_ckpt=True, **options)

    def second(_):
        job, options = with_local_checkpoints(tmp_path)
        assert job.load(**options) == 15
        job.save(20, **options)

    run(first)
    run(second)
    damage.zero(step_folder(tmp_path, 20), "a")
    assert "wrong" in values(on_stock(lambda _: Job(tmp_path).load(), hang_after=20))
    assert run(lambda _: Job(tmp_path).load()) == [10, 10]


@mcore.needs_msc
@pytest.mark.skipif(mcore.MINOR == 17, reason="this release cannot load from a bucket")
def test_a_run_in_a_bucket_falls_back(tmp_path):
    (bucket,) = mcore.folders(tmp_path, "bucket")
    provider = {"type": "file", "options": {"base_path": str(bucket)}}
    (tmp_path / "msc.json").write_text(
        json.dumps({"profiles": {"s": {"storage_provider": provider}}})
    )
    env = {"MSC_CONFIG": tmp_path / "msc.json"}

    def start():
        job = Job("msc://s/run")
        mcore.MSC.enable()
        return job

    run(lambda _: list(map(start().save, (10, 20))), env=env)
    damage.zero(step_folder(bucket / "run", 20), "a")
    assert "wrong" in values(on_stock(lambda _: start().load(), env=env, hang_after=20))
    assert run(lambda _: start().load(), env=env) == [10, 10]
