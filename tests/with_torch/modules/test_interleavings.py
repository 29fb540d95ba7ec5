"""Saves, rival jobs and readers in every order, with a failure or a kill at every step."""

import os
import pickle
import random
from contextlib import suppress
from pathlib import Path

import pytest

from nemo_ckpt_fix import CheckpointError
from nemo_ckpt_fix.errors import Retryable, Unknown
from nemo_ckpt_fix.format import layout
from nemo_ckpt_fix.format.layout import COMMON, INDEX, MARKER, DataName
from nemo_ckpt_fix.storage import commit
from nemo_ckpt_fix.storage.commit import DataFiles, recover
from rig import leader
from rig.explorer import DIRECTORY, SYSTEM, Failed, MemoryPath, Process, apply, explore

HERE = MemoryPath("/run/ckpt")
EMPTY = {"/": DIRECTORY, "/run": DIRECTORY, str(HERE): DIRECTORY, f"{HERE}/notes": b""}
#: The small files of each format, the one that marks it complete last.
FORMATS = {"torch": (INDEX,), "0.19": (INDEX, MARKER), "0.18": (COMMON, INDEX, MARKER)}
long_search = pytest.mark.skipif(
    not os.environ.get("EXPLORE_ALL"), reason="takes minutes: `make explore` runs it"
)


def saves(form, *steps):
    """The leader's calls, in save.py's order. Returns the saves that committed, and returned."""

    def save(step, committed):
        own = commit.Commit(HERE, f"{step:016x}")
        try:
            garbage = own.begin([], may_use_stock_names=True)
            DataFiles(own.stage, own.has_links).delete(garbage.files)
            data = HERE / DataName("", 0, own.tag).numbered(0)
            data.create(exclusive=True).write([b"%d" % step])
            data.stat()
            small = {COMMON: b"%d" % step, INDEX: pickle.dumps((step, data.name)), MARKER: b"{}"}
            for name in FORMATS[form]:
                own.put(name, small[name])
            old = own.old_files([data.name])
            own.switch([COMMON] * (form == "0.19"), lambda: committed.append(step))
        except (OSError, CheckpointError, Retryable):
            with suppress(OSError, CheckpointError):
                leader.abort(own)
            return False
        with suppress(OSError, CheckpointError, Unknown):
            leader.clean_up(own, old, [data.name])
        return True

    def job():
        committed, returned = [], []
        for step in steps:
            returned += [step] * save(step, committed)
        return tuple(committed), tuple(returned)

    return job


def holding(form):
    return SYSTEM.run(saves(form, 1), EMPTY)[1] if form else EMPTY


def whole_step(tree, form):
    """Which save the destination holds, having checked that it is whole. None if incomplete."""
    files = {
        os.path.basename(p): each for p, each in tree.items() if os.path.dirname(p) == str(HERE)
    }
    if FORMATS[form][-1] not in files:
        return None
    step, name = pickle.loads(files[INDEX])
    assert files.get(name) == b"%d" % step, tree
    assert form == "torch" or files.get(COMMON, files[name]) == files[name], tree
    assert form != "0.18" or COMMON in files, tree
    return step


def has_a_tag(path):
    return layout.stock_name(os.path.basename(path)) != os.path.basename(path)


def reader():
    try:
        return recover(HERE)
    except (OSError, CheckpointError):
        return "error"


def loader():
    """As checkpoint/load.py reads: between two looks at the index, each after a recovery."""
    try:
        recover(HERE)
        before = (HERE / INDEX).read()
        common = (HERE / COMMON).read()
        data = (HERE / pickle.loads((HERE / INDEX).read())[1]).read()
        recover(HERE)
        return "error" if (HERE / INDEX).read() != before else common == data
    except (OSError, CheckpointError):
        return "error"


#: The old format and the new; each job's steps; the readers; how many calls may fail.
SCENARIOS = {
    "a reader": ("0.18", "0.18", [[2]], [{}], 1),
    "a reader that fails": ("0.18", "0.18", [[2]], [{"may_fail": True}], 1),
    "a read-only reader": ("0.18", "0.18", [[2]], [{"read_only": True}], 1),
    "a load": ("0.18", "0.18", [[2, 3]], [{"function": loader}], 0),
    "no old checkpoint": (None, "0.18", [[2]], [{}], 1),
    "common.pt has to go": ("0.18", "0.19", [[2]], [{}], 1),
    "over torch's format": ("torch", "0.18", [[2]], [{}], 1),
    "only the index changes": ("0.19", "0.19", [[2, 3]], [], 2),
    "a reader that sleeps into the next save": ("0.18", "0.18", [[2, 3]], [{}], 0),
    "a rival in torch's format": ("torch", "torch", [[2], [3]], [], 0),
    "a rival in an empty directory": (None, "0.18", [[2], [3]], [], 0),
    "a rival": ("0.18", "0.18", [[2], [3]], [], 0),
    "a rival that saves twice": (None, "torch", [[2], [3, 4]], [], 0),
    "a rival that fails and saves again": (None, "torch", [[3, 4], [2]], [], 1),
    "a job that fails beside a rival that saves twice": (None, "torch", [[2], [3, 4]], [], 1),
    "a rival and a failure": ("0.18", "0.18", [[2], [3]], [], 1),
    "a reader that sleeps, and a failure": ("0.18", "0.18", [[2, 3]], [{}], 1),
    "two failures": ("0.18", "0.18", [[2]], [{"may_fail": True}], 2),
    "two readers": ("0.18", "0.18", [[2]], [{}, {}], 1),
}
LONG = list(SCENARIOS)[-8:]


@pytest.mark.parametrize(
    "scenario", [pytest.param(name, marks=[long_search] * (name in LONG)) for name in SCENARIOS]
)
def test_the_old_checkpoint_or_a_new_one(scenario):
    old_form, form, jobs, others, faults = SCENARIOS[scenario]
    steps, after_a_kill, count = [step for job in jobs for step in job], {}, 0
    old = 1 if old_form else None

    def recovered(tree):
        """If every process died now: what the next load finds, and the next save leaves."""
        if id(tree) not in after_a_kill:
            whole_step(tree, form)
            _, finished = SYSTEM.run(reader, tree)
            step = whole_step(finished, form) or (old_form and whole_step(finished, old_form))
            assert step in (old, *steps), tree
            after_a_kill[id(tree)] = step
            _, last = SYSTEM.run(saves(form, 8), tree)
            assert whole_step(last, form) == 8, tree
            # Nothing accounts for what a job writes once its rival has removed its stage.
            strays = {each for each in last if has_a_tag(each) and len(jobs) > 1}
            assert last.keys() - strays == holding(form).keys(), tree
        return after_a_kill[id(tree)]

    with SYSTEM.installed():
        # Only the first job's calls fail, or the states would not fit into memory.
        processes = [Process(saves(form, *job), may_fail=job is jobs[0]) for job in jobs]
        processes += [Process(**{"function": reader} | each) for each in others]
        for tree, points, failed in explore(holding(old_form), processes, faults):
            step, count = recovered(tree), count + 1
            ended = [point.outcome for point in points[: len(jobs)] if point.outcome]
            for committed, returned in ended:
                assert set(returned) <= set(committed), tree
                assert not committed or step not in (None, old), tree
            if len(jobs) == 1 and ended:
                assert (step or 0) >= max(ended[0][0], default=0), tree
                assert failed or list(ended[0][1]) == steps
            for options, point in zip(others, points[len(jobs) :], strict=True):
                assert point.outcome is not False or old_form in (None, "torch"), tree
                assert point.outcome != "error" or options, tree
    assert set(after_a_kill.values()) == {old, *steps}
    print(f"\n  {count:,} states, {len(after_a_kill):,} directory trees", end=" ")


def _write(path, content):
    Path(path).write_bytes(content)


def test_the_file_system_in_memory_answers_as_a_real_one_does(tmp_path):
    dice, tree = random.Random(0), {str(tmp_path): DIRECTORY}
    folders = [f"{tmp_path}/{name}" for name in ("a", "a/b", "c")]
    files = [f"{folder}/{name}" for folder in (tmp_path, *folders) for name in "xy"]
    real = vars(os) | {
        "write": lambda path, content: Path(path).unlink(True) or _write(path, content),
        "read": lambda path: Path(path).read_bytes(),
        "listdir": lambda path: tuple(sorted(os.listdir(path))),
    }
    for number in range(3000):
        folder, (file, other) = dice.choice(folders), dice.sample(files, 2)
        verb, *arguments = dice.choice([
            ("mkdir", folder), ("rmdir", folder), ("listdir", folder), ("unlink", file),
            ("read", file), ("write", file, b"%d" % number), ("replace", file, other),
            ("unlink", folder), ("link", file, other),
        ])  # fmt: skip
        try:
            expected = real[verb](*arguments)
        except OSError as error:
            expected = Failed(error.errno)
        if verb == "replace" and expected is None:  # Between two links of one file, it is no move.
            Path(file).unlink(missing_ok=True)
        result, tree = apply(tree, verb, *arguments)
        assert result == expected
