"""Runs with seeded random histories: the commands, the fallback and clean-up against the truth.

HISTORIES sets how many there are of each layout.
"""

import os
import random
from collections import Counter
from pathlib import Path

import pytest

from nemo_ckpt_fix import DamagedCheckpointError
from nemo_ckpt_fix.checkpoint import resume
from nemo_ckpt_fix.runs import frameworks, retention
from nemo_ckpt_fix.runs.run import Run
from nemo_ckpt_fix.storage.paths import locate
from rig import answers, run
from rig.histories import LAYOUTS, History

SEEDS = range(int(os.environ.get("HISTORIES", 4)))


def in_the_same_start(history):
    folder, job = str(history.folder), resume.Resume({locate(history.folder).resolve()})

    def load():
        pointer = frameworks.step_at(locate(history.path(history.pointed_at()))).pointer
        return history.load(
            Path(history.layout.name.format(job.step(folder, lambda: pointer).step))
        )

    return job.run(load)


def at_the_next_start(history):
    is_nemo = history.layout.pointer == "last"
    own = Run.at(locate(history.folder))
    choose = own.choose_alone if is_nemo else own.choose_for_workers
    newest = frameworks.step_at(locate(history.path(history.pointed_at())))
    for _ in history.on_disk:  # Each start that fails has found one more damaged step.
        try:
            return history.load(choose(newest).path)
        except DamagedCheckpointError:
            continue
    return "a crash loop"


def check(history, framework, counts):
    """Returns whether the run had to fall back."""
    if answers(history.folder) == [None] * 2:
        assert history.has_a_fork() and not history.is_on_record(), history.log
        counts["errors for a fork"] += 1
        history.pick()
    best, (named, by_verify) = history.best(), answers(history.folder)
    found = next(
        (each for each in history.on_disk.values() if str(history.path(each)) == named), None
    )
    assert named == by_verify and found, history.log
    assert not found.is_damaged, history.log
    assert not (found.is_abandoned and history.shows_a_fork_with(found)), history.log
    assert found is best or not history.is_on_record(), (found.number, best.number, history.log)
    if framework != "ms-swift":
        job = in_the_same_start if history.layout.name.startswith("iter") else at_the_next_start
        assert job(history) == found.value, history.log
    return found is not history.pointed_at()


def clean_up(history):
    best, clean = history.best(), history.clean()
    # Clean-up reads no data, so it may count on a step whose damage no load has met yet.
    unseen = [each for each in history.candidates() if each.is_damaged and each.looks_whole]
    needed = retention.Retention(folder := locate(history.folder), Run.at(folder).damage_in)
    if history.is_on_record() and not unseen:
        history.prune(lambda path: needed.needs(frameworks.step_at(locate(path))))
        assert (history.best(), history.clean()) == (best, clean), history.log
        older = [each for each in history.on_disk.values() if each.number < best.number]
        assert len(older) <= 1, history.log


@pytest.mark.parametrize("framework", LAYOUTS)
def test_every_answer_is_the_true_one(tmp_path, framework):
    def on_rank(_):
        counts = Counter()
        for seed in SEEDS:
            dice = random.Random(f"{framework} {seed}")
            history = History(LAYOUTS[framework], tmp_path / str(seed), dice)
            history.convert() if seed % 4 == 3 else history.train()
            events = [history.train, history.harm] * 3 + [history.roll_back, history.copy]
            events += [history.prune, lambda history=history: clean_up(history)]
            events += [history.debug, history.debug, history.make_nan_last, history.archive]
            for _ in range(14):
                dice.choice(events)()
                counts.update(checks=1, fallbacks=check(history, framework, counts))
        return counts

    (counts,) = run(on_rank, world=1, deadline=60 * len(SEEDS))
    print(f"\n{framework}: {dict(counts)}")
    assert counts["fallbacks"] > len(SEEDS)
