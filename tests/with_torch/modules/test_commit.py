"""The commit and its recovery, on plain files. Megatron's tests use real checkpoints."""

import itertools
import json
import os
import pickle
import shutil
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from nemo_ckpt_fix import CheckpointError
from nemo_ckpt_fix.format.layout import DataName, stock_name
from nemo_ckpt_fix.storage import commit
from nemo_ckpt_fix.storage.commit import DataFiles
from nemo_ckpt_fix.storage.paths import locate
from rig import faults, in_rank, leader, powercut, run

STAGE = ".nemo_ckpt_fix.0123456789abcdef"
THIRD_PARTY = {"notes.txt": b"not ours"}


def contents(step):
    """Each step has a data file that the other lacks."""
    names = ("__0_0.distcp", f"__{step}_0.distcp", ".metadata", "metadata.json")
    return {name: f"{name} of step {step}".encode() for name in names}


OLD, NEW = contents(1) | THIRD_PARTY, contents(2) | THIRD_PARTY
complete_files = powercut.complete_files


def recover(folder):
    return commit.recover(locate(folder))


def fill(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        locate(folder / name).write(content)
    return folder


def save(folder, step, files=1):
    """The leader's part in a save that has a common.pt."""
    own = commit.Commit(locate(folder), f"{step:016x}")
    try:
        garbage = own.begin([], may_use_stock_names=True)
        DataFiles(own.stage, own.has_links).delete(garbage.files)
        names = [DataName("", rank, own.tag).numbered(0) for rank in range(files)]
        fill(folder, dict.fromkeys(names, b"%d" % step))
        own.put(".metadata", pickle.dumps(names))
        own.put("common.pt", b"%d" % step)
        own.put("metadata.json", b"{}")
        old = own.old_files(names)
        own.switch([], lambda: None)
    except OSError:
        with suppress(OSError, CheckpointError):
            leader.abort(own)
        raise
    with suppress(OSError):
        leader.clean_up(own, old, names)


def step_in(folder):
    if (files := complete_files(folder)) is None:
        return None
    (step,) = {files[name] for name in ("common.pt", *pickle.loads(files[".metadata"]))}
    return int(step)


def cut_short_in_format_1(folder):
    """Built from docs/formats.md, not by the code: every release has to finish this."""
    new = fill(folder / STAGE / "new", contents(2))
    install = {
        path.name: [path.stat().st_size, path.stat().st_mtime_ns]
        for path in new.iterdir()
        if path.name != "metadata.json"
    }
    journal = {"version": 1, "install": install, "remove": ["__1_0.distcp"]}
    (folder / STAGE / "commit.json").write_text(json.dumps(journal))
    fill(folder, OLD)
    (folder / STAGE / "old").mkdir()
    for name in ("metadata.json", ".metadata"):
        (folder / name).rename(folder / STAGE / "old" / name)
    return folder


def test_a_commit_in_format_1_is_finished_by_many_at_once(tmp_path):
    for attempt in range(20):
        folder = cut_short_in_format_1(tmp_path / str(attempt))
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(recover, [folder] * 6))
        assert complete_files(folder) == NEW


def test_recovery_may_itself_be_cut_off_anywhere(tmp_path):
    def cut(_):
        recorder = powercut.Recorder(folder := cut_short_in_format_1(tmp_path / "ckpt"))
        recover(folder)
        for count, (tree, _) in enumerate(recorder.states(), 1):
            copy = powercut.restore(tree, tmp_path / str(count))
            assert complete_files(copy) in (None, NEW)
            recover(copy)
            assert complete_files(copy) == NEW
        return count

    assert run(cut, world=1)[0] > 20


@pytest.mark.parametrize("error", ["ENOSPC", "EIO"])
@pytest.mark.parametrize("lasting", [False, True])
def test_an_error_at_each_step_leaves_one_whole_checkpoint(tmp_path, error, lasting):
    def fail_in_turn(_):
        left, results = [None], set()

        def step(verb, path):
            if left[0] is not None:
                left[0] -= 1
                if left[0] == 0 or (lasting and left[0] < 0):
                    raise faults.os_error(error)

        faults.on_storage(tmp_path, step)
        for number in itertools.count(1):
            save(folder := fill(tmp_path / str(number), THIRD_PARTY), 1)
            left[0], raised = number, False
            try:
                save(folder, 2)
            except OSError:
                raised = True
            fired, left[0] = left[0] <= 0, None
            assert step_in(folder) in (1, 2, *[None] * lasting)
            recover(folder)
            assert step_in(folder) in (2, *[1] * raised)
            results.add((raised, step_in(folder) == 2))
            save(folder, 3)
            assert (step_in(folder), len(os.listdir(folder))) == (3, 5)
            if not fired:
                return number, results

    def hurry(rank):
        in_rank.setattr(commit, "_OWNER_TIMEOUT", 0)
        return fail_in_turn(rank)

    ((steps, results),) = run(hurry, world=1, settings={"backoff": 0})
    assert steps > 15
    if error == "EIO" and not lasting:
        assert results == {(False, True)}  # Every step is retried.
    else:
        assert {(True, False), (False, True)} <= results


def test_the_journal_of_a_commit_that_ended_does_not_hide_one_that_did_not(tmp_path):
    ended = fill(tmp_path / ".nemo_ckpt_fix.0000000000000000", {})
    (ended / "commit.json").write_text(json.dumps({"version": 1, "install": {}, "remove": []}))
    recover(cut_short_in_format_1(tmp_path))
    assert complete_files(tmp_path) == NEW


def test_a_copy_that_keeps_times_can_be_finished(tmp_path):
    shutil.copytree(cut_short_in_format_1(tmp_path / "a"), tmp_path / "b")
    recover(tmp_path / "b")
    assert complete_files(tmp_path / "b") == NEW


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": 4}, "needs a newer nemo_ckpt_fix"),
        ({"version": "1"}, "its journal is damaged"),
        ({"version": 2}, "its journal is damaged"),
        ({"install": [".metadata"]}, "its journal is damaged"),
        ({"install": None}, "its journal is damaged"),
        ({"remove": "__1_0.distcp"}, "its journal is damaged"),
        ({"remove": [7]}, "its journal is damaged"),
        ([], "its journal is damaged"),
        (None, "its journal is damaged"),
        ({"remove": ["../beside"]}, "outside the checkpoint"),
        ({"install": {".metadata": [1, 1]}}, "has been changed since"),
    ],
)
def test_a_journal_that_cannot_be_trusted_changes_nothing(tmp_path, change, words):
    folder = cut_short_in_format_1(tmp_path / "ckpt")
    (tmp_path / "beside").touch()
    journal = folder / STAGE / "commit.json"
    changed = json.loads(journal.read_text()) | change if isinstance(change, dict) else change
    journal.write_text(json.dumps(changed))
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(CheckpointError, match=words):
        recover(folder)
    assert sorted(tmp_path.rglob("*")) == before


def test_the_commit_costs_the_same_for_any_number_of_files(tmp_path):
    def count(_):
        changes, found = [], []
        faults.on_storage(tmp_path, lambda verb, path: changes.append((verb, path)))
        for files in (1, 64):
            save(folder := fill(tmp_path / str(files), {}), 1, files)
            changes.clear()
            save(folder, 2, files)
            assert step_in(folder) == 2
            # Only an old file, which is about to be deleted, ever moves.
            moved = [os.path.basename(path) for verb, path in changes if verb == "rename"]
            assert all(name == stock_name(name) for name in moved)
            found.append(sum(".distcp" not in path for _, path in changes))
        return found

    ((few, many),) = run(count, world=1)
    assert few == many


def cut_short_in_format_3(folder):
    """Built from docs/formats.md, not by the code."""
    small = {"common.pt": b"2", ".metadata": pickle.dumps(["__0_1234567890120.distcp"])}
    install = {name: [len(data), zlib.crc32(data)] for name, data in small.items()}
    journal = {"install": install, "retire": {"integrity.json": None}, "version": 3}
    fill(folder, {"__0_1234567890120.distcp": b"2", "common.pt": b"2", "integrity.json": b""})
    fill(folder / STAGE, {"commit.json": json.dumps(journal).encode(), "claim": b""})
    fill(folder / STAGE / "new", {".metadata": small[".metadata"], "metadata.json": b"{}"})
    fill(folder / STAGE / "old", {"metadata.json": b"{}"})
    return folder


def test_a_commit_in_format_3_is_finished_unless_stock_has_written_there_since(tmp_path):
    recover(folder := cut_short_in_format_3(tmp_path / "a"))
    assert (step_in(folder), len(os.listdir(folder))) == (2, 4)
    fill(folder := cut_short_in_format_3(tmp_path / "b"), {"common.pt": b"7"})
    with pytest.raises(CheckpointError, match="has been changed since"):
        recover(folder)
    assert step_in(folder) is None
