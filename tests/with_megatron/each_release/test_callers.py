"""What callers can see: exceptions, their arguments, and their own changes to upstream."""

import ctypes
import functools
import pickle
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException

import nemo_ckpt_fix
from rig import faults, mcore, run, values
from rig.mcore import MODES, dc, folders, on_stock, reload, save, state

modes = pytest.mark.parametrize("mode", MODES)


def raised_by(call, *args):
    with pytest.raises(BaseException) as raised:
        call(*args)
    return raised.value


def with_factory(step, action):
    sharded = state(step)
    tensor = sharded["w0"]
    sharded["w0"] = dc.mapping.ShardedTensorFactory(
        "w0", tensor.data, lambda *_: action() or tensor, lambda merged: merged
    )
    return sharded


def test_a_load_that_lacks_a_key_is_caught_as_on_stock(tmp_path):
    mcore.write_checkpoint(tmp_path, 1)

    def lack(rank):
        error = raised_by(dc.load, state(0, tensors=4), str(tmp_path))
        assert mcore.loaded_step(tmp_path) == 1
        copies = error, pickle.loads(pickle.dumps(error)) if ours else error
        return [
            (
                [kind.__name__ for kind in type(each).__mro__],
                {type(cause) for cause, _ in getattr(each, "failures", {}).values()},
            )
            for each in copies
        ]

    ours = False
    stock = values(on_stock(lack, hang_after=20))
    ours = True
    for ((kinds, causes), _), found in zip(stock, run(lack), strict=True):
        assert "CheckpointException" in kinds
        for own_kinds, own_causes in found:
            assert {*kinds, "CheckpointError"} <= set(own_kinds)
            assert own_causes == causes


class BadFactor(ValueError):
    def __init__(self, factor, unit):
        super().__init__(f"{factor} {unit}")
        self.factor = factor


@modes
def test_a_factorys_own_error_is_caught_as_itself_on_every_rank(tmp_path, mode):
    def refuse():
        if dist.get_rank() == 1:
            raise BadFactor(3, "shards")

    def fail(rank):
        error = raised_by(save, with_factory(1, refuse), tmp_path, mode)
        return isinstance(error, BadFactor), error.factor, error.args

    expected = True, 3, ("3 shards",)
    if mode == "sync":
        assert on_stock(fail, hang_after=0)[1].value == expected
    assert run(lambda rank: (fail(rank), save(state(2), tmp_path, mode))[0]) == [expected] * 2
    assert reload(tmp_path) == 2


def test_a_failed_write_is_caught_by_what_caught_stocks(tmp_path):
    def fail(path):
        fired = faults.fail(path, "create", ".distcp", "ENOSPC")
        error = raised_by(save, state(1), path)
        assert fired.value
        return error

    stock, patched = folders(tmp_path, "stock", "patched")
    (theirs,) = values(on_stock(lambda _: type(fail(stock)), world=1))

    def compare(rank):
        error = fail(patched)
        save(state(2), patched)
        return [isinstance(error, kind) for kind in (theirs, CheckpointException, OSError)]

    assert run(compare) == [[True] * 3] * 2
    assert reload(patched) == 2


def test_a_load_fills_tensors_that_came_without_data(tmp_path):
    mcore.write_checkpoint(tmp_path, 1)

    def fill(rank):
        mcore.pretend_cuda_is_the_cpu()
        hollow = state(0)["w0"].without_data()
        dc.load({"w0": hollow}, str(tmp_path))
        return torch.equal(hollow.data, state(1)["w0"].data)

    assert values(on_stock(fill, hang_after=20)) == run(fill) == [True, True]


class Restart(BaseException):
    """As nvidia-resiliency-ext's RankShouldRestart."""


@pytest.mark.parametrize("when", ["planning", "waiting for a peer", "writing"])
def test_an_exception_that_steers_control_passes_through(tmp_path, when):
    def interrupt():
        main = ctypes.c_ulong(threading.main_thread().ident)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(main, ctypes.py_object(Restart))

    def steer(rank):
        def build():
            if when == "planning" and rank == 1:
                raise Restart
            if when == "waiting for a peer":
                # Its peer would wait for it for ever, if it could not be interrupted.
                threading.Timer(0.3, interrupt).start() if rank else faults.wait_for(left.exists)

        def step(verb, _):
            if armed and verb == "write" and rank == 1 and when == "writing":
                armed.clear()
                interrupt()
                time.sleep(1)

        save(state(1), path)
        armed = [True]
        faults.on_storage(path, step)
        error = raised_by(save, with_factory(2, build), path)
        left.touch()
        found = mcore.loaded_step(path)
        save(state(3), path)
        return type(error).__name__, "rank 1 was interrupted by Restart" in str(error), found

    (path,), left = folders(tmp_path, "ckpt"), tmp_path / "left"
    if when == "planning":
        stock = on_stock(lambda _: save(with_factory(1, throw), path), hang_after=20)
        assert [each.value for each in stock] == ["Restart: "] * 2
    assert run(steer) == [("CheckpointError", True, 1), ("Restart", False, 1)]
    assert reload(path) == 3


def throw():
    raise Restart


def test_an_exception_that_steers_control_is_taken_back_from_torch(tmp_path):
    mcore.write_checkpoint(tmp_path, 1)

    def steer(rank):
        planner = dc.strategies.torch.MCoreLoadPlanner
        resolve, planner.resolve_tensor = planner.resolve_tensor, lambda *_: throw()
        error = raised_by(mcore.loaded_step, tmp_path)
        planner.resolve_tensor = resolve
        return type(error).__name__, mcore.loaded_step(tmp_path)

    assert values(on_stock(steer, hang_after=20)) == [("CheckpointException", 1)] * 2
    assert run(steer) == [("Restart", 1)] * 2


@modes
@pytest.mark.parametrize("tool", ["skips", "redirects"])
def test_an_earlier_tool_that_saves_elsewhere_or_not_at_all(tmp_path, mode, tool):
    asked, elsewhere = folders(tmp_path, "asked", "elsewhere")
    mcore.write_checkpoint(asked, 1)

    def with_tool(rank):
        @functools.wraps(dc.save)
        def wrapper(sharded, path, *args, **kwargs):
            if tool == "redirects":
                return dc.serialization.save(sharded, str(elsewhere), *args, **kwargs)
            return None

        dc.save = wrapper
        nemo_ckpt_fix.install()
        if mode != "sync" and tool == "skips":
            assert mcore.request(state(2), asked, mode) is None
        else:
            save(state(2), asked, mode)

    run(with_tool, patched=False)
    assert (reload(asked), mcore.leftovers(asked)) == (1, [])
    assert reload(elsewhere) == (2 if tool == "redirects" else "unreadable")
