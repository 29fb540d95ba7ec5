"""Several of torch's saves in flight, and what comes after them: loads, interrupts, the end."""

import threading
import time
from concurrent.futures import Future

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import nemo_ckpt_fix
from rig import faults, interrupts, launch, plain, run, values, verify
from rig.plain import has_stagers, loaded_step, on_stock, raised_by, reload, save, state
from rig.plain_options import PlainWriter, ReversingReader


class SlowStager:
    """Its save's thread starts late. It copies nothing, since these tests change no tensor."""

    should_synchronize_after_execute = False

    def __init__(self, seconds, error=None):
        self._seconds, self._error = seconds, error

    def stage(self, values):
        staged = Future()
        end = (
            (staged.set_exception, [self._error]) if self._error else (staged.set_result, [values])
        )
        threading.Timer(self._seconds, *end).start()
        return staged


def begin(step, path, delay, error=None, **options):
    options |= {"checkpoint_id": path, "async_stager": SlowStager(delay, error)}
    return dcp.async_save(state(step), **options).upload_completion


@has_stagers
@pytest.mark.parametrize("shared", ["nothing", "the writer", "the planner", "only the group"])
def test_two_saves_whose_threads_start_in_another_order_on_each_rank(tmp_path, shared):
    def both(rank, parent):
        options = {
            "the writer": {"storage_writer": dcp.FileSystemWriter(parent)},
            "the planner": {"planner": dcp.DefaultSavePlanner()},
        }.get(shared, {})
        for name in ("model", "average"):
            save(state(7), parent / name)
        futures = []
        for step, name, delay in [(1, "model", rank), (2, "average", 1 - rank)]:
            if shared == "only the group":  # A subclass, so stock runs them, with its collectives.
                options["storage_writer"] = PlainWriter(parent / name)
            futures.append(begin(step, parent / name, 0.6 * delay, **options))
        return [bool(each.result()) for each in futures]

    def found(parent):
        return reload(parent / "model"), reload(parent / "average")

    if shared == "nothing":
        on_stock(lambda rank: both(rank, tmp_path / "stock"), deadline=5)
    run(lambda rank: both(rank, tmp_path / "patched"))
    assert found(tmp_path / "patched") == (1, 2)


@pytest.mark.parametrize("on_its_own_group", [False, True])
def test_a_sync_save_wins_over_an_earlier_one_that_is_still_writing(tmp_path, on_its_own_group):
    def preempted(path):
        save(state(7), path)
        hold, group = faults.Hold(path), dist.new_group() if on_its_own_group else None
        future = dcp.async_save(state(1), checkpoint_id=path, process_group=group)
        faults.wait_for(lambda: hold.held.value)
        hold.on = False
        threading.Timer(1, hold.release).start()
        save(state(2), path)
        future.result()

    if on_its_own_group:
        values(on_stock(lambda _: preempted(tmp_path / "stock")))
        assert reload(tmp_path / "stock") != 2
    run(lambda _: preempted(tmp_path / "patched"))
    assert reload(tmp_path / "patched") == 2


@has_stagers
@pytest.mark.parametrize("group", ["the world", "its own"])
def test_destroying_a_group_waits_for_a_save_that_has_not_begun(tmp_path, group):
    def leave(path):
        own = dist.new_group() if group == "its own" else None
        future = begin(1, path, 0.5, process_group=own)
        dist.destroy_process_group(own)
        return future.exception() is None

    on_stock(lambda _: leave(tmp_path / "stock"))
    assert reload(tmp_path / "stock") != 1
    assert run(lambda _: leave(tmp_path / "patched")) == [True, True]
    assert (reload(tmp_path / "patched"), verify(tmp_path / "patched").ranks) == (1, 2)


@has_stagers
def test_a_rank_never_takes_its_share_for_the_whole(tmp_path):
    def leave(_):
        future = begin(2, tmp_path, 0.3)
        dist.destroy_process_group()
        return "the process group was destroyed" in str(future.exception())

    run(lambda _: save(state(1), tmp_path))
    assert run(leave, settings={"disable": "finish_at_exit"}) == [True, True]
    assert reload(tmp_path) == 1


@has_stagers
@pytest.mark.parametrize("reader", [dcp.FileSystemReader, type("Own", (dcp.FileSystemReader,), {})])
def test_a_load_waits_for_an_earlier_save(tmp_path, reader):
    def load_at_once(path):
        save(state(1), path)
        future = begin(2, path, 0.5, process_group=dist.new_group())
        return loaded_step(path, storage_reader=reader(path)), bool(future.result())

    assert values(on_stock(lambda _: load_at_once(tmp_path / "stock"))) == [(1, True)] * 2
    assert run(lambda _: load_at_once(tmp_path / "patched")) == [(2, True)] * 2


@has_stagers
def test_a_load_that_stock_runs_waits_for_a_save_on_its_group(tmp_path):
    def load_at_once(rank, parent):
        old, new = parent / "old", parent / "new"
        save(state(1), old)
        future = begin(2, new, 0.5 * (1 - rank), storage_writer=PlainWriter(new))
        time.sleep(0.2)
        return loaded_step(old, storage_reader=ReversingReader(old)), bool(future.result())

    stock = on_stock(lambda rank: load_at_once(rank, tmp_path / "stock"), deadline=3)
    assert [each.value for each in stock] != [(1, True)] * 2
    assert run(lambda rank: load_at_once(rank, tmp_path / "patched")) == [(1, True)] * 2
    assert reload(tmp_path / "patched/new") == 2


@pytest.mark.parametrize("mode", ["sync", *["nvrx"] * plain.HAS_NVRX])
def test_a_tensor_with_a_gap_is_saved_as_on_stock_but_not_sealed(tmp_path, mode):
    def save_a_half(rank, path):
        half, alone = {"w0": state(1)["w0"]}, dist.new_group([0])
        if rank == 0 and mode == "sync":
            dcp.save_state_dict(half, dcp.FileSystemWriter(path), no_dist=True)
        elif rank == 0:
            writer = plain.nvrx_writer.FileSystemWriterAsync(str(path))
            pending = plain.nvrx_saver.save_state_dict_async_plan(half, writer, alone, 0)
            function, _, arguments = writer.get_save_function_and_args()
            function(*arguments)
            given = pending if isinstance(pending, tuple) else (pending,)
            plain.nvrx_saver.save_state_dict_async_finalize(*given)

    def load(path):
        dcp.load(back := {"w0": torch.zeros(1200, 8)}, checkpoint_id=path)
        return back["w0"].sum().item()

    if mode == "sync":
        stock = on_stock(lambda rank: save_a_half(rank, tmp_path / "stock"))
        if "Failed to validate global plan" in str(stock[0].value):
            pytest.skip("this release of torch refuses a gap itself")
        values(stock)
    outcomes = launch(lambda rank: save_a_half(rank, tmp_path / "patched"))
    assert values(outcomes) and "not sealed: no rank has saved a part of 'w0'" in outcomes[0].log
    assert verify(tmp_path / "patched").sealed is False
    half = torch.arange(4800.0).sum().item()
    assert run(lambda _: load(tmp_path / "patched"), world=1, patched=False) == [half]
    if mode == "sync":
        assert run(lambda _: load(tmp_path / "stock"), world=1, patched=False) == [half]


@has_stagers
@pytest.mark.parametrize("then", ["a barrier", "the next save"])
def test_the_staging_fails_on_one_rank(tmp_path, then):
    def fail(rank):
        save(state(1), tmp_path)
        error = raised_by(begin(2, tmp_path, 0, MemoryError() if rank else None).result)
        if then == "a barrier":
            dist.barrier()
            assert loaded_step(tmp_path) == 1
        save(state(3), tmp_path)
        return type(error).__name__

    assert run(fail, deadline=30) == ["CheckpointError", "MemoryError"]
    assert reload(tmp_path) == 3


@pytest.mark.parametrize("victims", [(0,), (1,), (0, 1)], ids=str)
@pytest.mark.parametrize("mode", ["sync", "thread"])
def test_an_interrupt_at_any_line_leaves_the_job_able_to_save(tmp_path, mode, victims):
    def sweep(_):
        writer = dcp.FileSystemWriter(tmp_path)
        return interrupts.sweep(
            lambda step: save(state(step), tmp_path, mode, storage_writer=writer),
            lambda: loaded_step(tmp_path),
            victims,
        )

    step, raised = run(sweep, settings={"timeout": 20}, deadline=3600, hang_after=30)[victims[0]]
    assert (reload(tmp_path), raised > interrupts.LINES / 2) == (step, True)


def test_a_rank_misses_a_call_that_nothing_tells_from_the_next(tmp_path):
    def miss(rank):
        saved = []
        for step in range(1, 5):
            values = {"nested": state(step)}
            try:
                if (rank, step) != (1, 2):
                    dcp.save(values, checkpoint_id=tmp_path)
                    saved.append(step)
            except nemo_ckpt_fix.CheckpointError:
                pass
            dist.barrier()
        dcp.load(back := {"nested": state(0)}, checkpoint_id=tmp_path)
        return saved, torch.equal(back["nested"]["w0"].to_local(), state(4)["w0"].to_local())

    assert run(miss, settings={"timeout": 1.5}) == [([1, 4], True)] * 2
