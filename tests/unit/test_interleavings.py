"""A commit's owner and its readers in every order, with a failure or a kill at every step."""

import os
import random
from pathlib import Path

import pytest

from nemo_ckpt_fix import CheckpointError
from nemo_ckpt_fix.storage import commit, destination
from rig.explorer import DIRECTORY, Failed, File, Process, System, apply, explore

HERE, MARKER = Path("/run/ckpt"), "metadata.json"
EMPTY = {"/": DIRECTORY, "/run": DIRECTORY, str(HERE): DIRECTORY, f"{HERE}/notes": File(b"", 0)}
long_search = pytest.mark.skipif(
    not os.environ.get("EXPLORE_ALL"), reason="takes minutes: `make explore` runs it"
)


def contents(step):
    """One file that every save replaces, and one that comes and goes. The clock stands still."""
    data = dict.fromkeys([".metadata", f"__{step % 2}_0.distcp"], File(b"%d" % step, step))
    return data | {MARKER: File(b"%d" % step, 0)}


def holding(step, marker=True):
    files = {name: each for name, each in contents(step).items() if marker or name != MARKER}
    return EMPTY | {f"{HERE}/{name}": each for name, each in files.items()}


def whole_step(tree):
    """Which save the destination holds, or None if it has no marker."""
    files = {p: f.content for p, f in tree.items() if f and os.path.dirname(p) == str(HERE)}
    if f"{HERE}/{MARKER}" not in files:
        return None
    step = int(files[f"{HERE}/{MARKER}"])
    assert files == {path: each.content for path, each in holding(step).items() if each}, tree
    return step


def owner(*steps):
    """Its outcome: the saves whose marker it was told of, and those that returned."""

    def save(system):
        marked, returned = [], []
        for step in steps:
            stage = None
            try:
                stage = destination.begin(HERE, [])
                for name, file in contents(step).items():
                    system.call("write", stage.new / name, *file)
                commit.commit(stage, [], lambda step=step: marked.append(step))
                returned.append(step)
            except (OSError, CheckpointError):
                if stage:
                    destination.discard(stage)
        return tuple(marked), tuple(returned)

    return save


def reader(system):
    try:
        return commit.recover(HERE)
    except (OSError, CheckpointError):
        return "error"


def loader(system):
    """As checkpoint/load.py reads: between two looks at the marker."""
    try:
        before = system.stat(HERE / MARKER)
        first = (HERE / MARKER).read_bytes()
        second = (HERE / ".metadata").read_bytes()
        return "error" if system.stat(HERE / MARKER) != before else first == second
    except OSError:
        return "error"


SCENARIOS = {
    "a reader": (holding(1), [2], [{}], 1),
    "a reader that fails": (holding(1), [2], [{"may_fail": True}], 1),
    "a read-only reader": (holding(1), [2], [{"read_only": True}], 1),
    "a load": (holding(1), [2, 3], [{"function": loader}], 1),
    "no old checkpoint": (holding(1, marker=False), [2], [{}], 1),
    "a reader that sleeps into the next save": (holding(1), [2, 3], [{}], 0),
    "the same, with a failure": (holding(1), [2, 3], [{}], 1),
    "two failures": (holding(1), [2], [{"may_fail": True}], 2),
    "two readers": (holding(1), [2], [{}, {}], 1),
}
LONG = ("the same, with a failure", "two failures", "two readers")


@pytest.mark.parametrize(
    "scenario", [pytest.param(name, marks=[long_search] * (name in LONG)) for name in SCENARIOS]
)
def test_the_old_checkpoint_or_the_new(scenario):
    start, steps, others, faults = SCENARIOS[scenario]
    old, after_a_kill, count = whole_step(start), {}, 0

    def recovered(tree):
        """If every process died now: what the next load finds, and the next save leaves."""
        if id(tree) not in after_a_kill:
            whole_step(tree)
            found, settled = system.run(reader, tree)
            step = after_a_kill[id(tree)] = whole_step(settled)
            assert found == (step is not None) and step in (old, *steps), tree
            _, last = system.run(owner(8), tree)
            assert (whole_step(last), last.keys()) == (8, holding(8).keys()), tree
        return after_a_kill[id(tree)]

    with System().installed() as system:
        processes = [Process(system, owner(*steps), may_fail=True)]
        processes += [Process(system, **{"function": reader} | each) for each in others]
        for tree, (saving, *reading), failed in explore(start, processes, faults):
            step, count = recovered(tree), count + 1
            if saving.outcome:
                marked, returned = saving.outcome
                assert set(returned) <= set(marked) and (step or 0) >= max(marked, default=0), tree
                assert failed or list(returned) == steps
            for options, point in zip(others, reading, strict=True):
                assert point.outcome is not False or old is None, tree
                assert point.outcome != "error" or options, tree
    assert set(after_a_kill.values()) == {old, *steps}
    print(f"\n  {count:,} states, {len(after_a_kill):,} directory trees", end=" ")


def test_the_file_system_in_memory_answers_as_a_real_one_does(tmp_path):
    dice, tree = random.Random(0), {str(tmp_path): DIRECTORY}
    folders = [f"{tmp_path}/{name}" for name in ("a", "a/b", "c")]
    files = [f"{folder}/{name}" for folder in (tmp_path, *folders) for name in "xy"]
    real = vars(os) | {
        "write": lambda path, content, _: Path(path).write_bytes(content) and None,
        "read": lambda path: File(Path(path).read_bytes(), 0),
        "listdir": lambda path: tuple(sorted(os.listdir(path))),
    }
    for number in range(3000):
        folder, (file, other) = dice.choice(folders), dice.sample(files, 2)
        verb, *arguments = dice.choice([
            ("mkdir", folder), ("rmdir", folder), ("listdir", folder), ("unlink", file),
            ("read", file), ("write", file, b"%d" % number, 0), ("replace", file, other),
        ])  # fmt: skip
        try:
            expected = real[verb](*arguments)
        except OSError as error:
            expected = Failed(error.errno)
        result, tree = apply(tree, verb, *arguments)
        assert result == expected
