"""What a save or a load says about state that it does not keep or restore, and about its pause."""

import random
import re
import shutil
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import nemo_ckpt_fix
from rig import damage, launch, plain, run, values
from rig.plain import loaded_step, on_stock, raised_by, save, state

pytestmark = pytest.mark.skipif(torch.__version__ < "2.4", reason="its load() drops objects")


def recording(kind):
    """A list that gets the details of this rank's events of one kind."""
    found = []
    nemo_ckpt_fix.on_event(lambda event: event.kind == kind and found.append(event.details))
    return found


def training(steps):
    torch.manual_seed(steps)
    net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    adam = torch.optim.Adam(net.parameters())
    for _ in range(steps):
        net(torch.ones(4)).sum().backward()
        adam.step()
    return net, adam


@pytest.mark.parametrize("outer", ["", "app"])
def test_moments_that_a_fresh_optimizer_has_not_asked_for_are_named(tmp_path, outer):
    def nested(**parts):
        parts = {key: each.state_dict() if outer else each for key, each in parts.items()}
        return {outer: parts} if outer else parts

    def job(_):
        events, (net, adam) = recording("unread"), training(1)
        empty = {"extra": {"empty": torch.zeros(0), "number": 1}}
        dcp.save(nested(model=net, adam=adam) | empty, checkpoint_id=tmp_path)
        fresh_net, fresh_adam = training(0)
        dcp.load(nested(model=fresh_net), checkpoint_id=tmp_path)
        dcp.load(nested(model=net, adam=adam) | empty, checkpoint_id=tmp_path)
        assert not events
        dcp.load(nested(model=fresh_net, adam=fresh_adam), checkpoint_id=tmp_path)
        assert fresh_net[1].weight.equal(net[1].weight) and not fresh_adam.state
        return [each["prefixes"] for each in events]

    stock, ours = on_stock(job), launch(job)
    prefix = f"{outer}.adam.state".lstrip(".")
    assert (values(stock), values(ours)) == ([[]] * 2, [[{prefix: 12}]] * 2)
    assert [each.log.count("NOT RESTORED") for each in (*stock, *ours)] == [0, 0, 1, 0]
    assert f"{prefix} (12)" in ours[0].log


def test_only_what_no_rank_reads_is_left_behind(tmp_path):
    def job(rank):
        def layers(numbers, value):
            return {"model": {f"layers.{n}.w": torch.full((2,), float(value)) for n in numbers}}

        events, own = recording("unread"), range(3 * rank, 3 * rank + 3)
        dcp.save(layers(own, 7), checkpoint_id=tmp_path)
        dcp.load(layers(own, 0), checkpoint_id=tmp_path)
        reader = dcp.FileSystemReader(tmp_path)
        dcp.load_state_dict(layers(own, 0), reader, no_dist=True)
        assert not events
        dcp.load(loaded := layers(own[:2], 0), checkpoint_id=tmp_path)
        assert all(each.tolist() == [7, 7] for each in loaded["model"].values())
        return [each["prefixes"] for each in events]

    assert (values(on_stock(job)), run(job)) == ([[]] * 2, [[{"model.layers.*": 2}]] * 2)


def generators(seed):
    return {
        "torch": torch.Generator().manual_seed(seed).get_state(),
        "python": random.Random(seed).getstate(),
        "numpy": np.random.RandomState(seed).get_state(),
    }


@pytest.mark.parametrize("mode", ["sync", "thread"])
def test_values_of_which_only_one_ranks_is_kept_are_named(tmp_path, mode):
    def job(rank):
        events = recording("divergent")
        word = "".join(["a", "b"])
        alike = {
            "rng": generators(0), f"rng_{rank}": generators(rank), "nan": torch.tensor(torch.nan),
            # Equal, though they do not pickle alike.
            "words": (word, word if rank else "ab"), "set": {8, 16} if rank else {16, 8},
            "view": torch.arange(4.0 + rank)[:4], "unknown": range(rank),
        }  # fmt: skip
        save(state(1) | alike, tmp_path / "alike", mode)
        assert not events
        for _ in range(2):
            save(state(1) | {"rng": generators(rank), "seen": rank}, tmp_path / "apart", mode)
        dcp.load(loaded := {"rng": generators(9)}, checkpoint_id=tmp_path / "apart")
        is_own = loaded["rng"]["torch"].equal(generators(rank)["torch"])
        return [each["keys"] for each in events], is_own

    stock, ours = on_stock(job), launch(job)
    assert [events for events, _ in values(stock)] == [[], []]
    keys = ["rng.numpy", "rng.python", "rng.torch", "seen"]
    assert [events for events, _ in values(ours)] == [[keys] * 2] * 2
    assert [own for _, own in values(ours)] == [own for _, own in values(stock)] != [True, True]
    assert [each.log.count("ONLY ONE RANK'S") for each in (*stock, *ours)] == [0, 0, 1, 0]


class Slow:
    def state_dict(self):
        time.sleep(0.3)
        return {"slow": 1}

    def load_state_dict(self, _):
        pass


class SlowPlanner(dcp.DefaultSavePlanner):
    def create_local_plan(self):
        time.sleep(0.3)
        return super().create_local_plan()


@pytest.mark.parametrize(("mode", "least"), [("sync", 0.6), ("thread", 0.5)])
def test_the_pause_counts_all_the_time_that_the_caller_has_waited(tmp_path, mode, least):
    def job(_):
        records, began = [], time.monotonic()
        nemo_ckpt_fix.on_save(records.append)
        save(state(1) | {"part": Slow()}, tmp_path, mode, planner=SlowPlanner())
        waited = time.monotonic() - began
        nemo_ckpt_fix.log.SUMMARY.log()
        return [least <= each.pause_seconds <= each.total_seconds <= waited for each in records]

    assert values(on_stock(job)) == [[], []]
    outcomes = launch(job)
    assert values(outcomes) == [[True]] * 2
    assert float(re.search(r"summary: saves=1 pause=([\d.]+)", outcomes[0].log)[1]) >= least
    assert plain.reload(tmp_path) == 1


@pytest.mark.parametrize("layout", ["ckpt_{}", "{}/weights_and_more"])
def test_the_error_for_damage_names_the_newest_whole_checkpoint_beside_it(tmp_path, layout):
    paths = {step: tmp_path / layout.format(step) for step in (9, 10, 20, 100)}
    run(lambda _: [save(state(step), path) for step, path in paths.items()])
    damage.zero(paths[100])
    damage.zero(paths[20])
    assert plain.reload(paths[100]) == "mixed"

    def job(rank):
        named = re.search(r"beside it is '([^']*)'", str(raised_by(loaded_step, paths[100])))
        step = loaded_step(named[1])
        dist.barrier()
        for each in (9, 10) if rank == 0 else ():
            shutil.rmtree(paths[each])
        dist.barrier()
        return step, "beside" in str(raised_by(loaded_step, paths[100]))

    assert run(job) == [(10, False)] * 2


def test_a_load_lists_the_files_that_it_has_not_checked(tmp_path):
    run(lambda _: save(state(1), tmp_path))
    torch.save({"epoch": 1}, tmp_path / "meta.pt")
    (tmp_path / "metadata.json").write_text("{}")
    outcomes = launch(lambda _: loaded_step(tmp_path))
    assert values(outcomes) == [plain.reload(tmp_path)] * 2 == [1, 1]
    assert "checked=all unchecked_files='meta.pt, metadata.json'" in outcomes[0].log
