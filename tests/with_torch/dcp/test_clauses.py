"""An error of torch's own calls is caught by stock's clauses and by ours, and by no other."""

import os
import pickle

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from nemo_ckpt_fix import CheckpointError, DamagedCheckpointError, NemoCkptFixError
from rig import faults, launch, run, values
from rig.plain import on_stock, raised_by, reload, save, state

CLAUSES = Exception, dcp.CheckpointException, OSError, RuntimeError, ValueError, AttributeError


def clauses(error):
    return [each.__name__ for each in CLAUSES if isinstance(error, each)]


def wrong_shape(path):
    dcp.load({"w0": torch.zeros(3)}, checkpoint_id=path)


def cut_index(path):
    os.truncate(path / ".metadata", 100)
    dist.barrier()
    dcp.load(state(0), checkpoint_id=path)


def missing_file(path):
    (path / "__1_0.distcp").unlink(missing_ok=True)
    dist.barrier()
    dcp.load(state(0), checkpoint_id=path)


def denied_path(path):
    faults.fail(path / "inner", "mkdir", "", "EACCES", times=99)
    save(state(2), path / "inner")


def file_in_the_way(path):
    save(state(2), path / ".metadata")


def full_disk(path):
    faults.fail(path.parent, "create", ".distcp", "ENOSPC", times=dist.get_rank())
    save(state(2), path.parent / "other", "thread")


def unpicklable_value(path):
    save(state(2) | {"f": lambda: 0}, path.parent / "other")


def unpicklable_plan(path):
    class Planner(dcp.DefaultSavePlanner):
        def create_local_plan(self):
            return dcp.SavePlan([], planner_data=lambda: 0)

    save(state(2), path, planner=Planner())


MISTAKES = (
    wrong_shape, cut_index, missing_file, denied_path, file_in_the_way, full_disk,
    unpicklable_value, unpicklable_plan,
)  # fmt: skip


def test_the_same_clauses_catch_each_mistake(tmp_path):
    def make_all(parent):
        found = {}
        for mistake in MISTAKES:
            save(state(1), path := parent / mistake.__name__ / "ckpt")
            error = raised_by(mistake, path)
            if parent.name == "patched":
                assert isinstance(error, CheckpointError) and isinstance(error, NemoCkptFixError)
                is_damage = mistake in (cut_index, missing_file)
                assert isinstance(error, DamagedCheckpointError) == is_damage, error
                assert not is_damage or error.file in (".metadata", "__1_0.distcp")
                assert clauses(pickle.loads(pickle.dumps(error))) == clauses(error)
            if isinstance(error, dcp.CheckpointException):
                assert all(isinstance(cause, Exception) for cause, _ in error.failures.values())
            found[mistake.__name__] = clauses(error)
        return found

    theirs = values(on_stock(lambda _: make_all(tmp_path / "stock")))
    assert theirs[0]["wrong_shape"] == ["CheckpointException"]
    assert run(lambda _: make_all(tmp_path / "patched")) == theirs
    assert reload(tmp_path / "patched/unpicklable_plan/ckpt") == 1


def test_a_lost_peer_is_the_error_of_a_collective(tmp_path):
    def save_alone(rank, path):
        save(state(1), path)
        dist.barrier()
        if rank == 1:
            os._exit(1)
        return clauses(raised_by(save, state(2), path))

    theirs, _ = on_stock(lambda rank: save_alone(rank, tmp_path / "stock"), hang_after=20)
    ours, _ = launch(lambda rank: save_alone(rank, tmp_path / "patched"))
    assert ours.value == theirs.value == ["Exception", "RuntimeError"]
    assert reload(tmp_path / "patched") == 1
