"""Finds the checkpoints and other files under a folder, and checks the files, each by its kind."""

from collections.abc import Collection, Iterator
from contextlib import suppress

from ..errors import Damage, Unknown
from ..format import layout, parser, safetensors, text
from ..storage import verify
from ..storage.paths import StoragePath
from ..storage.report import MISSING, Report
from . import trackers

_BY_TORCH = (".pt", ".ckpt")
_NO_WEIGHTS = (".json", ".yaml", ".txt", ".jinja", ".model", ".py", ".md")
_COUNTERS = (trackers.TRAIN_STATE, "data.pt")
_NEVER_BLANK = (trackers.TEXT, trackers.RUN_CONFIG)
_JSON = ("io.json", "training_info.json")
#: A look that skips the data still reads a file of up to this size.
_SMALL = 1 << 20


def walk(
    folder: StoragePath, depth: int, *, into_checkpoints: bool,
    seen: set[StoragePath] | None = None, skip: Collection[str] = (),
) -> Iterator[tuple[StoragePath, bool]]:  # fmt: skip
    """Yield each checkpoint, with True, and each other file. Stages and drafts are hidden."""
    seen = set() if seen is None else seen
    if folder.resolve() in seen:
        return
    seen.add(folder.resolve())
    names = folder.listdir()
    if verify.holds_a_save(folder, names):
        yield folder, True
        if not into_checkpoints:
            return
    for name in sorted(set(names).difference(layout.own_files(names), layout.stages(names), skip)):
        with suppress(PermissionError):
            found = (folder / name).find()
            if found and not found.is_dir and not name.startswith("."):
                yield folder / name, False
            elif found and found.is_dir and depth:
                yield from walk(
                    folder / name, depth - 1, into_checkpoints=into_checkpoints, seen=seen
                )


def checkpoints(folder: StoragePath, depth: int, skip: Collection[str] = ()) -> list[StoragePath]:
    """List the directories at or under a folder that a distributed save has written to."""
    found = walk(folder, depth, into_checkpoints=True, skip=skip)
    return [path for path, is_checkpoint in found if is_checkpoint]


def holds_weights(file: StoragePath) -> bool | None:
    """Say whether a file holds tensors, by its name. None for a format that we do not know."""
    if file.name in _COUNTERS or file.name.endswith(_NO_WEIGHTS):
        return False
    return True if file.name.endswith((*_BY_TORCH, safetensors.SUFFIX)) else None


def check(report: Report, name: str, *, needed: bool, skip_data: bool) -> None:
    """Add what is wrong with one file, if it is of a kind that we know."""
    file = report.path / name
    with report.checking(name):
        if name.endswith(_BY_TORCH):
            source = file.source()
            with suppress(Unknown):  # Not every .pt file is torch.save's.
                skip_data &= source.size > _SMALL
                parser.check_record(source, 0, source.size, skip_data=skip_data)
        elif name.endswith(safetensors.SUFFIX):
            safetensors.check(file.source())
            report.note("safetensors have no checksum: only their headers and sizes were checked")
        elif name.endswith(safetensors.INDEX_SUFFIX):
            for listed in sorted(safetensors.files_in(file.source()) - {*file.parent.listdir()}):
                if "/" not in listed:
                    report.add_damage(name.removesuffix(file.name) + listed, None, MISSING)
        elif file.name in _JSON:
            text.json_object(file.read())
        elif file.name in _NEVER_BLANK and needed and trackers.is_blank(file.read()):
            raise Damage("is empty")
