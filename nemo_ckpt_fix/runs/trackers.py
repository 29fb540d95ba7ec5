"""The files in which a run points at its newest step."""

import functools
import json
import re
from contextlib import suppress
from typing import NamedTuple

from ..errors import Damage, Unknown
from ..format import parser
from ..storage.paths import StoragePath

TEXT = "latest_checkpointed_iteration.txt"
#: A copy of the step's own TRAIN_STATE.
STATE = "latest_train_state.pt"
TRAIN_STATE = "train_state.pt"
RUN_CONFIG = "run_config.yaml"
#: What a tracker may say in place of a number, and the name of that checkpoint's directory.
RELEASE = "release"

_MAX_BYTES = 1 << 20
_EDITED = re.compile(r"""['"]?(?:iter_|global_step_)?(\d{1,18}|release)/?['"]?""")


class Pointer(NamedTuple):
    """What a tracker names. A release may have been saved at any step."""

    step: int
    release: bool = False

    def __str__(self) -> str:
        return RELEASE if self.release else str(self.step)


class Tracker(NamedTuple):
    path: StoragePath
    #: None if it names nothing that we can read.
    pointer: Pointer | None
    #: False if the frameworks are known not to read it as it is.
    clean: bool


def read(run: StoragePath) -> list[Tracker]:
    """The last written first: that is a person's edit, or what a kill between the two left."""
    found = []
    for name, parse in ((TEXT, _parse_text), (STATE, functools.partial(_parse_state, run))):
        with suppress(FileNotFoundError, NotADirectoryError):
            found.append(Tracker(run / name, *parse((run / name).source().read(0, _MAX_BYTES))))
    return sorted(found, key=lambda each: -each.path.stat().mtime_ns)


def pointer(trackers: list[Tracker]) -> Pointer | None:
    return next((each.pointer for each in trackers if each.pointer), None)


def _parse_text(data: bytes) -> tuple[Pointer | None, bool]:
    with suppress(ValueError):
        if (step := int(data.decode())) >= 0:
            return Pointer(step), True
    text = data.decode(json.detect_encoding(data), "replace")
    found = _EDITED.fullmatch(text.strip().lower())
    if found is None:
        # Only a blank one is proof of a kill. Other text may mean something to the framework.
        return None, bool(data.strip(b"\0 \t\r\n"))
    if found[1] == RELEASE:
        return Pointer(0, release=True), data.strip() == b"release"
    return Pointer(int(found[1])), False


def _parse_state(run: StoragePath, data: bytes) -> tuple[Pointer | None, bool]:
    try:
        with parser.Record.of(data) as record:
            numbers = record.integers("step", "release")
    except Damage:
        return None, False
    except Unknown:
        numbers = {}
    if "step" not in numbers:  # Of a layout that the framework may know, though we do not.
        return None, True
    if "release" in numbers:
        return Pointer(numbers["step"], bool(numbers["release"])), True
    # megatron-core 0.20 stores no such flag, but this file is a copy of its checkpoint's.
    of_release = run / RELEASE / TRAIN_STATE
    return Pointer(numbers["step"], of_release.exists() and of_release.read() == data), True


def point(tracker: StoragePath, target: Pointer, folder: StoragePath) -> None:
    tracker.put((folder / TRAIN_STATE).read() if tracker.name == STATE else str(target).encode())
