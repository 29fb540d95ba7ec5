"""Finds the checkpoints and other files under a folder, and checks the files, each by its kind."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress

from ..errors import Damage, Unknown
from ..format import layout, parser, safetensors, text
from ..storage import shards, verify
from ..storage.paths import StoragePath
from ..storage.report import MISSING, Report
from . import trackers

#: Of the many kinds of .bin file, only Hugging Face's are known to be torch.save's.
_BY_TORCH = re.compile(r".*\.(pt|pth|ckpt)|(\w*pytorch_model|adapter_model|optimizer).*\.bin")
_NO_WEIGHTS = (".json", ".yaml", ".txt", ".jinja", ".model", ".py", ".md")
_COUNTERS = (trackers.TRAIN_STATE, trackers.STATE, "data.pt")
_NEVER_BLANK = (trackers.TEXT, trackers.RUN_CONFIG)
_JSON = ("io.json", "training_info.json", trackers.TRAINER_STATE)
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
        skip = [*skip, *layout.own_files(names), *layout.stages(names)]
    for name in sorted(set(names).difference(skip)):
        with suppress(PermissionError):
            found = (folder / name).find()
            if found and not found.is_dir and not name.startswith("."):
                yield folder / name, False
            elif found and found.is_dir and depth:
                yield from walk(
                    folder / name, depth - 1, into_checkpoints=into_checkpoints, seen=seen
                )


def holds_weights(file: StoragePath) -> bool | None:
    """Say whether a file holds tensors, by its name. None for a format that we do not know."""
    if file.name in _COUNTERS or file.name.endswith(_NO_WEIGHTS):
        return False
    return (
        True if _BY_TORCH.fullmatch(file.name) or file.name.endswith(safetensors.SUFFIX) else None
    )


def check(report: Report, name: str, *, needed: bool, skip_data: bool) -> None:
    """Add what is wrong with one file, and list it as checked or as unchecked."""
    file = report.path / name
    with report.checking(name):
        if name.endswith(safetensors.SUFFIX):
            _check_safetensors(report, name, skip_data)
        elif _BY_TORCH.fullmatch(file.name):
            try:
                check_torch_file(report, name, skip_data)
            except Unknown:  # Not every .pt file is torch.save's.
                report.unchecked.append(name)
        else:
            _check_text(report, name, needed)
            report.unchecked.append(name)


def check_torch_file(report: Report, name: str, skip_data: bool) -> None:
    """Check a file against the CRCs that torch.save has put into it. Raises Damage or Unknown."""
    source = (report.path / name).source()
    skip_data &= source.size > _SMALL
    has_crcs = parser.check_record(source, 0, source.size, skip_data=skip_data)
    (report.checked if has_crcs else report.unchecked).append(name)


def _check_safetensors(report: Report, name: str, skip_data: bool) -> None:
    if seal := shards.check_file(report, name):
        entries = verify.sealed_entries(shards.own_entry(seal)._replace(name=name))
        verify.check_records(report, list(entries), skip_data)
        report.checked.append(name)


def _check_text(report: Report, name: str, is_needed: bool) -> None:
    """Check the form of the few text files whose form we know. They have no checksum."""
    file = report.path / name
    if name.endswith(safetensors.INDEX_SUFFIX):
        for listed in sorted(safetensors.files_in(file.source()) - {*file.parent.listdir()}):
            if "/" not in listed:
                report.add_damage(name.removesuffix(file.name) + listed, None, MISSING)
    elif file.name in _JSON:
        text.json_object(file.read())
    elif file.name in _NEVER_BLANK and is_needed and trackers.is_blank(file.read()):
        raise Damage("is empty")
