"""The files in which a run points at its newest step."""

import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..format import parser
from . import durable

TEXT = "latest_checkpointed_iteration.txt"
#: A copy of the step's own TRAIN_STATE.
STATE = "latest_train_state.pt"
TRAIN_STATE = "train_state.pt"
RUN_CONFIG = "run_config.yaml"
#: What a tracker may say in place of a number, and the number that stands for it here.
RELEASE, RELEASE_STEP = "release", 0

_MOST_BYTES = 1 << 20
_EDITED = re.compile(r"""['"]?(?:iter_|global_step_)?(\d{1,18}|release)/?['"]?""")


class Tracker(NamedTuple):
    path: Path
    #: None if it is empty or garbled.
    step: int | None
    #: Whether the frameworks can read it as it is.
    clean: bool


def read(run: Path) -> list[Tracker]:
    """The last written first: that is a person's edit, or what a kill between the two left."""
    found = []
    for name, parse in ((TEXT, _parse_text), (STATE, _parse_state)):
        with suppress(FileNotFoundError, NotADirectoryError), open(run / name, "rb") as stream:
            found.append(Tracker(run / name, *parse(stream.read(_MOST_BYTES))))
    return sorted(found, key=lambda each: -each.path.stat().st_mtime_ns)


def pointer(trackers: list[Tracker]) -> int | None:
    return next((each.step for each in trackers if each.step is not None), None)


def _parse_text(data: bytes) -> tuple[int | None, bool]:
    with suppress(ValueError):
        if (step := int(data.decode())) >= 0:
            return step, True
    wide = data.startswith((b"\xff\xfe", b"\xfe\xff"))
    found = _EDITED.fullmatch(
        data.decode("utf-16" if wide else "utf-8-sig", "replace").strip().lower()
    )
    if found is None:
        return None, False
    return RELEASE_STEP if found[1] == RELEASE else int(found[1]), data.strip() == b"release"


def _parse_state(data: bytes) -> tuple[int | None, bool]:
    with suppress(parser.Damage), parser.Record.of(data) as record:
        return record.integer("step"), True
    return None, False


def point(tracker: Path, step: int, folder: Path) -> None:
    if tracker.name == STATE:
        durable.replace(tracker, lambda path: shutil.copyfile(folder / TRAIN_STATE, path))
    else:
        text = RELEASE if folder.name == RELEASE else str(step)
        durable.replace(tracker, lambda path: Path(path).write_text(text))
