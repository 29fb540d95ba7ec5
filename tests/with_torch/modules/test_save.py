"""A save by itself: real ranks, our writer, and torch's planner in place of Megatron."""

import itertools
import os
import pickle
from pathlib import Path

import pytest
import torch
from torch.distributed.checkpoint import metadata
from torch.distributed.checkpoint.filesystem import _StorageInfo

from nemo_ckpt_fix.checkpoint.save import Request, Save, State, in_flight
from nemo_ckpt_fix.distributed.calls import numbered
from nemo_ckpt_fix.format import layout
from nemo_ckpt_fix.storage.paths import locate
from nemo_ckpt_fix.transfer import segments
from nemo_ckpt_fix.transfer.writer import WriteJob
from rig import caught, faults, run

WAY = [State.OPEN, State.WRITING, State.WRITTEN, State.COMMITTED]


def test_only_the_documented_transitions_are_legal(monkeypatch):
    legal = {*itertools.pairwise(WAY), *itertools.product(WAY[:3], set(State) - set(WAY))}
    for before, after in itertools.product(State, State):
        subject = Save(Request("path", locate("path"), layout.TORCH, blocking=True), None)
        monkeypatch.setattr(subject, "_state", before)
        if (before, after) in legal:
            subject._move(after)
            assert subject.state is after
        else:
            with pytest.raises(RuntimeError, match=f"{before.name} cannot become {after.name}"):
                subject._move(after)


def start(path, value, blocking=True, seen=None):
    """A save of one number from each rank. Returns it, and what writes its index and marker."""

    def upstream(own, attempt):
        rank = attempt.root.rank
        pieces = segments.cut([segments.piece_of(0, torch.tensor(value + rank))])
        files = {f"__{rank}_{own.staging.tag}0.distcp": pieces}
        own.plan(WriteJob(own.destination, files, exclusive=True))
        if blocking:
            own.write(attempt)
            write_index(own)
        else:
            own.job.start()
        return None if blocking else own.job

    def write_index(own):
        everyones = [None] * torch.distributed.get_world_size()
        torch.distributed.all_gather_object(everyones, own.job.result().locations[0])
        if torch.distributed.get_rank() == 0:
            places = {metadata.MetadataIndex(e.file): _StorageInfo(*e[1:]) for e in everyones}
            keys = {each.file: metadata.BytesStorageMetadata() for each in everyones}
            index = metadata.Metadata(keys, storage_data=places)
            for name, data in {".metadata": pickle.dumps(index), "metadata.json": b"{}"}.items():
                own.staging.draft(name, lambda to, n=name, d=data: Path(to, n).write_bytes(d))

    def run(ticket):
        save = Save(Request(path, locate(path), layout.MEGATRON, blocking), ticket)
        if seen is not None:
            seen.append(save)
        save.run(None, lambda attempt: upstream(save, attempt))
        return save

    save = numbered(None, lambda: (path, None), run)
    return save, lambda: write_index(save)


def held(path):
    shards = sorted(path.glob("*.distcp"))
    assert sorted(os.listdir(path)) == [".metadata", *(s.name for s in shards), "metadata.json"]
    named = pickle.loads((path / ".metadata").read_bytes()).storage_data.values()
    return [torch.load(path / place.relative_path).item() for place in named], len(shards)


def test_the_states_of_saves_that_overlap(tmp_path):
    def overlap(rank):
        (first, its_index), (second, index) = (start(tmp_path, n, False) for n in (10, 20))
        found = [first.state, second.state]
        second.finalize(index)
        found += [first.state, second.state]
        first.finalize(its_index)
        assert in_flight(locate(tmp_path)) == []
        return [each.name for each in found]

    assert run(overlap) == [["WRITING", "WRITING", "SUPERSEDED", "COMMITTED"]] * 2
    assert held(tmp_path) == ([20, 21], 2)


@pytest.mark.parametrize(
    ("verb", "suffix", "state", "values"),
    [
        ("write", ".distcp", "ABORTED", ([10, 11], 2)),
        ("rename", "new/.metadata", "ABORTED", ([10, 11], 2)),
        ("fsync", "/parent", "COMMITTED", ([20, 21], 2)),
    ],
)
def test_the_state_after_a_failure_says_what_is_there(tmp_path, verb, suffix, state, values):
    (path := tmp_path / "parent/ckpt").mkdir(parents=True)

    def fail(rank):
        start(path, 10)
        seen = []
        faults.fail(tmp_path, verb, suffix, "ENOSPC")
        assert "No space left" in str(caught(start, path, 20, seen=seen))
        return seen[0].state.name

    assert run(fail)[0] == state
    assert held(path) == values


def test_a_save_has_no_public_attribute_that_changes(tmp_path):
    def attributes(_):
        save, _ = start(tmp_path, 10)
        return [sorted(n for n in vars(each) if n[0] != "_") for each in (save, save.staging)]

    assert run(attributes) == [[["destination", "request"], []]] * 2
    assert held(tmp_path) == ([10, 11], 2)
