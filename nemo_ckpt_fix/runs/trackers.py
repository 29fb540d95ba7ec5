"""Reads and writes the trackers, the files in which a run points at its newest step."""

import json
import os
import re
from contextlib import suppress
from pathlib import PurePath
from typing import Literal, NamedTuple

from ..errors import Damage, Unknown
from ..format import parser, text
from ..storage.paths import StoragePath

TEXT = "latest_checkpointed_iteration.txt"
#: A copy of the step's own TRAIN_STATE.
STATE = "latest_train_state.pt"
TRAIN_STATE = "train_state.pt"
RUN_CONFIG = "run_config.yaml"
#: The last file that Hugging Face's Trainer writes into a step.
TRAINER_STATE = "trainer_state.json"
#: What a tracker may say in place of a number, and the name of that checkpoint's directory.
RELEASE = "release"
#: Within a Megatron run, a second one for the steps that are not kept.
NON_PERSISTENT = "non_persistent"

_EDITED = re.compile(r"""['"]?(?:iter_|global_step_)?(\d{1,18}|release)/?['"]?""")


class Pointer(NamedTuple):
    """What a tracker names. A release may have been saved at any step."""

    step: int
    release: bool = False

    def __str__(self) -> str:
        return RELEASE if self.release else str(self.step)

    @property
    def folder_name(self) -> str:
        """Return the name that Megatron-LM and Bridge give to the step."""
        return RELEASE if self.release else f"iter_{self.step:07d}"


class Tracker(NamedTuple):
    path: StoragePath
    #: None if it names nothing that we can read.
    pointer: Pointer | None
    #: False if the frameworks are known not to read it as it is.
    clean: bool
    #: Of STATE, the framework that goes by it. megatron-core 0.20 writes it, but never reads it.
    reader: Literal["Bridge", "Megatron-LM", ""] = ""

    @property
    def is_blank(self) -> bool:
        """Say whether a kill has left the tracker empty or cut short."""
        return self.pointer is None and not self.clean


def read(run: StoragePath) -> list[Tracker]:
    """Read a run's trackers. The one that its framework goes by comes first."""
    found = []
    with suppress(FileNotFoundError, NotADirectoryError):
        found.append(Tracker(run / TEXT, *_parse_text((run / TEXT).read())))
    with suppress(FileNotFoundError, NotADirectoryError):
        state = _parse_state(run, (run / STATE).read())
        if state.reader and found and _has_gone_on_without(state, found[0]):
            state = state._replace(reader="")
        # Megatron-LM finds its non-persistent steps by the text alone.
        is_passed_over = state.reader == "Megatron-LM" and run.name == NON_PERSISTENT
        found.insert(0 if state.reader and not is_passed_over else 1, state)
    return found


def _has_gone_on_without(state: Tracker, other: Tracker) -> bool:
    """Say whether the run has passed to a framework that keeps no train state."""
    if not (state.pointer and other.pointer) or other.pointer.step <= state.pointer.step:
        return False
    step = other.path.parent / other.pointer.folder_name
    return step.is_dir() and not (step / TRAIN_STATE).exists()


def disagreement(trackers: list[Tracker]) -> str:
    """Say so if the text names another step than the framework takes, as after a person's edit."""
    if len(trackers) < 2 or not trackers[0].reader:
        return ""
    state, edited = trackers
    if edited.pointer is None or str(edited.pointer) == str(state.pointer):
        return ""
    return (
        f"{TEXT} says {edited.pointer}, but {state.reader} goes by {STATE}, which says"
        f" {state.pointer}. If that was an edit, delete {STATE}"
    )


def pointer(trackers: list[Tracker]) -> Pointer | None:
    return next((each.pointer for each in trackers if each.pointer), None)


def linked_step(run: StoragePath) -> str:
    """Return the name that Automodel's LATEST gives. That is a text file where links cannot be."""
    name = (run / "LATEST").resolve().name
    if name == "LATEST":
        with suppress(FileNotFoundError):
            return PurePath(os.fsdecode((run / "LATEST.txt").read().strip())).name
    return name


def is_blank(data: bytes) -> bool:
    return not data.strip(b"\0 \t\r\n")


def _parse_text(data: bytes) -> tuple[Pointer | None, bool]:
    with suppress(ValueError):
        if (step := int(data.decode())) >= 0:
            return Pointer(step), True
    typed = data.decode(json.detect_encoding(data), "replace")
    found = _EDITED.fullmatch(typed.strip().lower())
    if found is None:
        # Only a blank one is proof of a kill. Other text may mean something to the framework.
        return None, not is_blank(data)
    if found[1] == RELEASE:
        return Pointer(0, release=True), data.strip() == b"release"
    return Pointer(int(found[1])), False


def _parse_state(run: StoragePath, data: bytes) -> Tracker:
    try:
        with parser.ZipRecord.of(data) as record:
            numbers = record.integers("step", "release", "do_train")
    except Damage:
        return Tracker(run / STATE, None, False)
    except Unknown:
        numbers = {}
    if "step" not in numbers:  # Of a layout that the framework may know, though we do not.
        return Tracker(run / STATE, None, True)
    if "release" in numbers:
        named = Pointer(numbers["step"], bool(numbers["release"]))
        return Tracker(run / STATE, named, True, "Megatron-LM")
    # The others store no such flag, but this file is a copy of its checkpoint's.
    of_release = run / RELEASE / TRAIN_STATE
    named = Pointer(numbers["step"], of_release.exists() and of_release.read() == data)
    # Older releases of Bridge have the same fields as megatron-core 0.20.
    config = run / named.folder_name / RUN_CONFIG
    has_its_config = config.exists() and text.is_by_bridge(config.read())
    is_bridges = "do_train" not in numbers or has_its_config
    return Tracker(run / STATE, named, True, "Bridge" if is_bridges else "")


def point(tracker: StoragePath, target: Pointer, folder: StoragePath) -> None:
    tracker.put((folder / TRAIN_STATE).read() if tracker.name == STATE else str(target).encode())
