"""The commit and its recovery, on plain files. tests/mcore does the same to real checkpoints."""

import itertools
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from nemo_ckpt_fix import CheckpointError
from nemo_ckpt_fix.storage import commit, destination, durable
from rig import faults, powercut, run
from rig.powercut import complete_files

STAGE = ".nemo_ckpt_fix.0123456789abcdef"
FOREIGN = {"notes.txt": b"not ours"}


def contents(step):
    """Each step has a shard that the other lacks."""
    names = ("__0_0.distcp", f"__{step}_0.distcp", ".metadata", "metadata.json")
    return {name: f"{name} of step {step}".encode() for name in names}


OLD, NEW = contents(1) | FOREIGN, contents(2) | FOREIGN


def fill(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        durable.write(folder / name, lambda stream, content=content: stream.write(content))
    return folder


def staged(folder, step=2):
    stage = destination.begin(folder, [])
    fill(stage.new, contents(step))
    return stage


def cut_short_in_format_1(folder):
    """Built from docs/guarantees.md, not by the code: every release has to finish this."""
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
            list(pool.map(commit.recover, [folder] * 6))
        assert complete_files(folder) == NEW


def test_recovery_may_itself_be_cut_off_anywhere(tmp_path):
    def cut(_):
        recorder = powercut.Recorder(folder := cut_short_in_format_1(tmp_path / "ckpt"))
        commit.recover(folder)
        for count, (tree, _) in enumerate(recorder.states(), 1):
            copy = powercut.restore(tree, tmp_path / str(count))
            assert complete_files(copy) in (None, NEW)
            commit.recover(copy)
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
            stage = staged(folder := fill(tmp_path / str(number), OLD))
            left[0], raised = number, False
            try:
                commit.commit(stage, [], lambda: None)
            except OSError:
                raised = True
                destination.discard(stage)
            fired, left[0] = left[0] <= 0, None
            assert complete_files(folder) in (OLD, NEW, *[None] * lasting)
            commit.recover(folder)
            assert complete_files(folder) in (NEW, *[OLD] * raised)
            results.add((raised, complete_files(folder) == NEW))
            commit.commit(staged(folder, 3), [], lambda: None)
            assert sorted(os.listdir(folder)) == sorted(contents(3) | FOREIGN)
            if not fired:
                return number, results

    ((steps, results),) = run(fail_in_turn, world=1, settings={"backoff": 0})
    assert steps > 15
    if error == "EIO" and not lasting:
        assert results == {(False, True)}  # Every step is retried.
    else:
        assert {(True, False), (False, True)} <= results


def test_the_journal_of_a_commit_that_ended_does_not_hide_one_that_did_not(tmp_path):
    ended = fill(tmp_path / ".nemo_ckpt_fix.0000000000000000", {})
    (ended / "commit.json").write_text(json.dumps({"version": 1, "install": {}, "remove": []}))
    commit.recover(cut_short_in_format_1(tmp_path))
    assert complete_files(tmp_path) == NEW


def test_a_copy_that_keeps_times_can_be_finished(tmp_path):
    shutil.copytree(cut_short_in_format_1(tmp_path / "a"), tmp_path / "b")
    commit.recover(tmp_path / "b")
    assert complete_files(tmp_path / "b") == NEW


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": 3}, "needs a newer nemo_ckpt_fix"),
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
        commit.recover(folder)
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("old", [OLD, FOREIGN])
def test_a_rollback_may_be_cut_off_anywhere(tmp_path, old):
    def cut(_):
        stage = staged(folder := fill(tmp_path / "ckpt", old))
        recorder, found = powercut.Recorder(folder), []
        fired = faults.fail(folder, "rename", "new/metadata.json", "EDQUOT")
        with pytest.raises(OSError, match="quota"):
            commit.commit(stage, [], lambda: found.append("marker"))
        for count, (tree, ended) in enumerate(recorder.states()):
            copy = powercut.restore(tree, tmp_path / str(count))
            assert complete_files(copy) in (None, OLD)
            commit.recover(copy)
            found.append(complete_files(copy))
            assert not ended or found[-1] != NEW
        return fired.value, found

    ((fired, found),) = run(cut, world=1)
    expected = [NEW, OLD if old is OLD else None]
    assert fired and all(each in expected for each in found)
    assert all(each in found for each in expected)
