"""nvidia-resiliency-ext's local checkpoints, of Megatron's state."""

import gc
import importlib
import os
import shutil
import weakref
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.distributed as dist

from nemo_ckpt_fix import CheckpointError, DamagedCheckpointError
from rig import caught, damage, faults, launch, mcore, run, values
from rig.mcore import on_stock, state

if not mcore.HAS_NVRX:
    pytest.skip("needs nvidia-resiliency-ext", allow_module_level=True)

_LOCAL = "nvidia_resiliency_ext.checkpointing.local"
Manager = importlib.import_module(f"{_LOCAL}.ckpt_managers.local_manager").LocalCheckpointManager
Clique = importlib.import_module(f"{_LOCAL}.replication.strategies").CliqueReplicationStrategy
Aware = importlib.import_module(f"{mcore.dc.__name__}.tensor_aware_state_dict")
modes = pytest.mark.parametrize("is_async", [False, True])
SIZE = 4000


def manager(folder, replicated=False):
    mcore.pretend_cuda_is_the_cpu()
    return Manager(folder, repl_strategy=Clique(dist.new_group()) if replicated else None)


def aware(step, **more):
    whole = state(step, size=SIZE) | more
    return Aware.MCoreTensorAwareStateDict.from_state_dict(whole, algo="atomic")[0]


def save(own, step, is_async=False):
    if request := own.save(aware(step), step, is_async):
        queue = mcore.nvrx.AsyncCallsQueue(persistent=False)
        queue.schedule_async_request(request)
        queue.maybe_finalize_async_calls(blocking=True)


def loaded_step(own):
    if own.find_latest() == -1:
        return None
    loaded = own.load()[0].to_state_dict(state(0, size=SIZE), algo="atomic")
    expected = state(loaded["step"], size=SIZE)
    same = all(torch.equal(loaded[f"w{n}"], expected[f"w{n}"].data) for n in range(3))
    return loaded["step"] if same else "mixed"


def file_of(folder, step, rank, holder=None):
    return folder / str(rank if holder is None else holder) / f"iter_{step:07d}_{rank}_local.pt"


def reload(folder, replicated=False, patched=False):
    return run(lambda _: loaded_step(manager(folder, replicated)), patched=patched)


@pytest.mark.parametrize("replicated", [False, True])
@modes
def test_it_is_synced_by_no_other_process_and_stock_loads_it(tmp_path, is_async, replicated):
    def write(rank):
        own, synced = manager(tmp_path, replicated), set()
        faults.on_storage(tmp_path, lambda verb, at: verb == "fsync" and synced.add(at))
        for step in (1, 2):
            save(own, step, is_async)
        faults.wait_for(lambda: len(os.listdir(own.local_ckpt_dir)) == 1 + replicated)
        return len(synced), psutil.Process().children()

    assert run(write) == [(3 + 2 * replicated, [])] * 2
    assert reload(tmp_path, replicated) == reload(tmp_path, replicated, patched=True) == [2, 2]


@modes
def test_saving_a_state_again_gives_the_same_bytes(tmp_path, is_async):
    def twice(rank, folder):
        own, found = manager(folder), set()
        for _ in range(2):
            own.latest_iteration = -1
            save(own, 1, is_async)
            found.add(file_of(folder, 1, rank).read_bytes())
        return len(found)

    if not is_async:
        assert values(on_stock(lambda rank: twice(rank, tmp_path / "stock"))) == [1, 1]
    assert run(lambda rank: twice(rank, tmp_path / "patched")) == [1, 1]
    assert reload(tmp_path / "patched") == [1, 1]


def test_an_async_save_holds_the_state_as_it_was(tmp_path):
    def write(rank):
        own, args = manager(tmp_path), SimpleNamespace(consumed=1)
        request = own.save(aware(1, args=args), 1, is_async=True)
        args.consumed = 2
        request.execute_sync()
        return own.find_latest(), own.load()[0].common["args"].consumed

    assert run(write) == [(1, 1)] * 2


@modes
def test_a_failure_on_one_rank_is_raised_on_all_and_the_older_one_stays(tmp_path, is_async):
    def fail(rank, folder, is_async):
        own = manager(folder)
        save(own, 1)
        faults.fail(folder, "create", ".dirty.pt", "ENOSPC", times=rank)
        error = caught(save, own, 2, is_async)
        return isinstance(error, CheckpointError), "rank 1: OSError: [Errno 28]" in str(error)

    assert on_stock(lambda rank: fail(rank, tmp_path / "stock", False))[0].kind == "hung"
    assert run(lambda rank: fail(rank, tmp_path, is_async)) == [(True, True)] * 2
    assert (reload(tmp_path), file_of(tmp_path, 2, 0).exists()) == ([1, 1], False)


def test_what_a_killed_save_left_does_not_stop_the_next(tmp_path):
    (tmp_path / "1").mkdir()
    (tmp_path / "1/iter_0000001_1_local.dirty.pt").write_text("half")
    assert "already exists" in on_stock(lambda _: save(manager(tmp_path), 1), hang_after=0)[1].value
    run(lambda _: save(manager(tmp_path), 1))
    assert reload(tmp_path) == [1, 1]


@pytest.mark.parametrize("sealed", [True, False])
def test_a_damaged_file_is_passed_over_for_its_replica(tmp_path, sealed):
    run(lambda _: save(manager(tmp_path, replicated=True), 1), patched=sealed)
    damage.zero_file(file_of(tmp_path, 1, 1))
    assert reload(tmp_path, replicated=True) == [1, "mixed"]
    outcomes = launch(lambda _: loaded_step(manager(tmp_path, replicated=True)))
    assert values(outcomes) == [1, 1] and "Its replica is used" in outcomes[0].log
    damage.zero_file(file_of(tmp_path, 1, 1, holder=0))
    assert reload(tmp_path, replicated=True, patched=True) == [None, None]


@pytest.mark.parametrize("harm", ["cut", "another rank's", "another save's"])
def test_all_ranks_pass_over_a_step_for_an_earlier_one(tmp_path, harm):
    for name, step in (("a", 2), ("b", 2), ("c", 1)):
        run(lambda _, name=name, step=step: save(manager(tmp_path / name), step))
    folder = shutil.copytree(tmp_path / "c", tmp_path / "a", dirs_exist_ok=True)
    if harm == "cut":
        damage.cut_file(file_of(folder, 2, 1))
    else:
        other = file_of(folder, 2, 0) if "rank" in harm else file_of(tmp_path / "b", 2, 1)
        shutil.copy(other, file_of(folder, 2, 1))
    assert values(on_stock(lambda _: manager(folder).find_latest())) == [2, 2]
    assert reload(folder, patched=True) == [1, 1]
    run(lambda _: (loaded_step(own := manager(folder)), save(own, 2)))
    assert reload(folder, patched=True) == [2, 2]


def test_a_step_that_the_caller_names_is_refused_if_damaged(tmp_path):
    def load(rank):
        own = manager(tmp_path)
        own.latest_iteration = 1
        return isinstance(caught(own.load), DamagedCheckpointError) if rank else bool(own.load())

    run(lambda _: save(manager(tmp_path), 1))
    damage.zero_file(file_of(tmp_path, 1, 1))
    assert run(load) == [True, True]
    switched_off = run(
        lambda _: loaded_step(manager(tmp_path)), settings={"disable": "local_checkpoints"}
    )
    assert switched_off == [1, "mixed"]


def test_an_async_saves_copies_are_freed_without_the_cycle_collector(tmp_path):
    def write(_):
        gc.disable()
        own, whole = manager(tmp_path), aware(1)
        queue = mcore.nvrx.AsyncCallsQueue(persistent=False)
        queue.schedule_async_request(own.save(whole, 1, True))
        copies = [weakref.ref(each) for each in whole.tensors]
        del whole
        queue.maybe_finalize_async_calls(blocking=True)
        return [each() is None for each in copies]

    assert run(write) == [[True] * 3] * 2
    assert reload(tmp_path) == [1, 1]
