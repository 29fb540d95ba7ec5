"""The transaction by itself: real ranks, our writer, and torch's planner in place of Megatron."""

import itertools
import os
import pickle

import pytest
import torch
from torch.distributed.checkpoint import metadata
from torch.distributed.checkpoint.filesystem import _StorageInfo

from nemo_ckpt_fix.checkpoint import transaction
from nemo_ckpt_fix.checkpoint.save import Save
from nemo_ckpt_fix.checkpoint.transaction import State, Transaction
from nemo_ckpt_fix.transfer import segments
from nemo_ckpt_fix.transfer.writer import WriteJob, open_new
from rig import caught, faults, run

WAY = [State.OPEN, State.PLANNED, State.WRITING, State.WRITTEN, State.COMMITTED]


def test_only_the_documented_transitions_are_legal():
    legal = {*itertools.pairwise(WAY), *itertools.product(WAY[:4], set(State) - set(WAY))}
    for before, after in itertools.product(State, State):
        subject = Transaction("path", blocking=True)
        subject.state = before
        if (before, after) in legal:
            subject.move(after)
            assert subject.state is after
        else:
            with pytest.raises(RuntimeError, match=f"{before.name} cannot become {after.name}"):
                subject.move(after)


def start(path, value, blocking=True, seen=None):
    """A save of one number from each rank. Returns it, and what writes its index and marker."""

    def upstream(own, attempt):
        rank = attempt.root.rank
        shard = {
            f"__{rank}_0.distcp": segments.cut([segments.whole(0, torch.tensor(value + rank))])
        }
        own.plan(WriteJob(str(own.folder), shard, open_new))
        if blocking:
            own.write(attempt)
            write_index()
        else:
            own.job.start()
        return None if blocking else own.job

    def write_index():
        own = transaction.current()
        everyones = [None] * torch.distributed.get_world_size()
        torch.distributed.all_gather_object(everyones, own.job.result().locations[0])
        if torch.distributed.get_rank() == 0:
            places = {metadata.MetadataIndex(e.file): _StorageInfo(*e[1:]) for e in everyones}
            keys = {each.file: metadata.BytesStorageMetadata() for each in everyones}
            index = metadata.Metadata(keys, storage_data=places)
            (own.folder / ".metadata").write_bytes(pickle.dumps(index))
            own.stage.create()
            (own.stage.new / "metadata.json").write_text("{}")

    save = Save(path, blocking)
    if seen is not None:
        seen.append(save)
    save.run(upstream)
    return save, [write_index]


def held(path):
    shards = [f"__{rank}_0.distcp" for rank in (0, 1)]
    assert sorted(os.listdir(path)) == [".metadata", *shards, "metadata.json"]
    return [torch.load(path / name).item() for name in shards]


def test_the_states_of_saves_that_overlap(tmp_path):
    def overlap(rank):
        (first, its_index), (second, index) = (start(tmp_path, n, False) for n in (10, 20))
        found = [first.transaction.state, second.transaction.state]
        second.finalize(index)
        found += [first.transaction.state, second.transaction.state]
        first.finalize(its_index)
        assert transaction.current() is None
        return [each.name for each in found]

    assert run(overlap) == [["WRITING", "WRITING", "SUPERSEDED", "COMMITTED"]] * 2
    assert held(tmp_path) == [20, 21]


@pytest.mark.parametrize(
    ("verb", "suffix", "state", "values"),
    [
        ("write", "__1_0.distcp", "ABORTED", [10, 11]),
        ("rename", "new/metadata.json", "ABORTED", [10, 11]),
        ("fsync", "/parent", "COMMITTED", [20, 21]),
    ],
)
def test_the_state_after_a_failure_says_what_is_there(tmp_path, verb, suffix, state, values):
    (path := tmp_path / "parent/ckpt").mkdir(parents=True)

    def fail(rank):
        start(path, 10)
        seen = []
        faults.fail(tmp_path, verb, suffix, "ENOSPC")
        assert "No space left" in str(caught(start, path, 20, seen=seen))
        return seen[0].transaction.state.name

    assert run(fail) == [state] * 2
    assert held(path) == values
