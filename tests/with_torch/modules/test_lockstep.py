"""Rounds and lock-step calls on real gloo ranks, without Megatron."""

import os
import threading
import time
from contextlib import suppress

import pytest
import torch
import torch.distributed as dist

from nemo_ckpt_fix import CheckpointError, settings
from nemo_ckpt_fix.distributed.channel import subtrees
from nemo_ckpt_fix.distributed.connect import blocks
from nemo_ckpt_fix.distributed.failures import InsideCollective
from nemo_ckpt_fix.distributed.lockstep import LockStep
from rig import caught, faults, in_rank, launch, run, values


def in_lock_step(body, **options):
    return LockStep("testing", **options).run(body)


@pytest.mark.parametrize("size", [2, 3, 16, 17, 1000, 8192])
def test_the_tree_reaches_every_rank_over_few_connections(size):
    edges = [(rank, below[0]) for rank in range(size) for below in subtrees(rank, size)]
    assert sorted(child for _, child in edges) == list(range(1, size))
    for parent, child in edges:
        assert set(blocks(parent, size).values()) & set(blocks(child, size).values())
    peers = [sum(len(each) - 1 for each in blocks(rank, size).values()) for rank in range(size)]
    assert max(peers) <= 46


def every_collective():
    rank, world, last = dist.get_rank(), dist.get_world_size(), dist.get_world_size() - 1
    everyones, gathered, scattered, told = [None] * world, [None] * world, [None], [rank, "x" * 999]
    dist.all_gather_object(everyones, {"rank": rank})
    dist.gather_object(rank, gathered if rank == last else None, dst=last)
    dist.scatter_object_list(scattered, list(range(world, 0, -1)), src=1)
    dist.broadcast_object_list(told, src=last)
    total, most, copied = torch.tensor([rank, 1]), torch.tensor(rank), torch.full((5000,), rank)
    dist.all_reduce(total)
    dist.all_reduce(most, dist.ReduceOp.MAX, async_op=True).wait()
    dist.broadcast(copied, src=1)
    rows, roots = list(torch.zeros(world, 2)), list(torch.zeros(world, 2))
    dist.all_gather(rows, torch.ones(2) * rank)
    dist.gather(torch.ones(2) * rank, roots if rank == 1 else None, dst=1)
    dist.barrier()
    tensors = [each.tolist() for each in (total, most, copied, *rows, *roots)]
    return everyones, gathered, scattered, told, tensors


@pytest.mark.parametrize("world", [3, 18])  # 18 needs a second level of gloo groups.
def test_redirected_collectives_give_what_torchs_own_do(world):
    def compare(rank):
        before = dist.barrier
        same = in_lock_step(lambda _: every_collective()) == every_collective()
        error = caught(in_lock_step, lambda _: (1 / (rank - world + 1), every_collective()))
        return same, dist.barrier is before, error.ranks

    assert run(compare, world=world) == [(True, True, (world - 1,))] * world


def test_other_threads_keep_the_group_and_its_numbering_is_undisturbed():
    def check(rank):
        first = dist.new_group()

        def body(attempt):
            flag, before = torch.ones(1), attempt.root.rounds
            other = threading.Thread(target=dist.all_reduce, args=(flag,))
            other.start()
            other.join()
            return flag.item(), attempt.root.rounds - before

        found = in_lock_step(body)
        return found, int(dist.new_group().group_name) - int(first.group_name)

    assert run(check) == [((2, 0), 1)] * 2


def test_ranks_at_different_collectives_are_told_so():
    def differ(rank):
        def body(_):
            return dist.barrier() if rank else dist.all_gather_object([0, 0], 0)

        return str(caught(in_lock_step, body)), in_lock_step(lambda _: "next")

    message = "testing failed: rank 1: is at 'barrier' while rank 0 is at 'all_gather_object'"
    assert run(differ) == [(message, "next")] * 2


@pytest.mark.parametrize(("failing", "attempts"), [((1,), 1), ((0, 1), 2)])
def test_a_device_collective_is_repeated_only_if_every_rank_failed_in_it(failing, attempts):
    def fail(rank):
        numbers = []

        def body(attempt):
            numbers.append(attempt.number)
            if rank in failing and not attempt.number:
                raise InsideCollective from RuntimeError(faults.ALLOCATION)

        try:
            in_lock_step(body, retry=True)
        except CheckpointError:
            return len(numbers), "raised"
        return len(numbers), "returned"

    assert run(fail) == [(attempts, "returned" if attempts == 2 else "raised")] * 2


def on_hearing_the_verdict(attempt, action):
    """A leaf of the tree receives one message a round, and the next round is the call's last."""
    link = attempt.root.link
    receive = link.receive

    def hear(*args):
        link.receive = receive
        message = receive(*args)
        action()
        return message

    link.receive = hear


@pytest.mark.parametrize("leader_last", [False, True])
def test_the_leader_can_wait_until_the_furthest_rank_knows_the_verdict(tmp_path, leader_last):
    heard, left = tmp_path / "heard", tmp_path / "left"

    def dawdle():
        with suppress(AssertionError):  # A leader that waits for us does not leave.
            faults.wait_for(left.exists, 0.3 if leader_last else 60)
        heard.touch()

    def call(rank):
        in_lock_step(
            lambda attempt: rank == 3 and on_hearing_the_verdict(attempt, dawdle),
            leader_last=leader_last,
        )
        found = heard.exists()
        if rank == 0:
            left.touch()
        return found, in_lock_step(lambda attempt: attempt.all_gather("next", rank))

    assert run(call, world=4)[0] == (leader_last, [0, 1, 2, 3])


def test_a_rank_lost_after_the_verdict_does_not_change_it():
    def call(rank):
        def body(attempt):
            if rank == 1:
                on_hearing_the_verdict(attempt, lambda: os._exit(0))
            return "saved"

        return in_lock_step(body, leader_last=True), str(caught(in_lock_step, lambda _: "next"))

    first, lost, *others = launch(call, world=4)
    assert lost.kind == "died"
    for outcome in first, *others:
        assert outcome.value[0] == "saved"
        assert "rank 1 died" in outcome.value[1]


def test_a_long_wait_names_the_missing_rank_and_ends_at_the_deadline():
    def dawdle(rank):
        in_lock_step(lambda _: None)
        time.sleep(4 * (rank == 3))
        return str(caught(in_lock_step, lambda attempt: attempt.round("meeting")))

    outcomes = launch(dawdle, world=4, settings={"timeout": 2})
    named = "waiting for rank 3 at 'meeting'"
    assert values(outcomes)[:3] == [f"testing failed: gave up after 2 s {named}"] * 3
    assert named in "".join(each.log for each in outcomes)


def test_ranks_with_different_settings_are_named():
    def differ(rank):
        in_rank.setattr(settings, "_current", settings.Settings(retries=3 + (rank == 2)))
        error = caught(in_lock_step, lambda _: None)
        in_rank.setattr(settings, "_current", settings.Settings(threads=1 + (rank == 2)))
        return str(error), in_lock_step(lambda _: "local settings may differ")

    outcomes = launch(differ, world=3)
    message = "testing failed: ranks differ in NEMO_CKPT_FIX_RETRIES: 3 on ranks 0-1; 4 on rank 2"
    assert values(outcomes) == [(message, "local settings may differ")] * 3
    assert "ranks differ in NEMO_CKPT_FIX_THREADS" in outcomes[0].log
