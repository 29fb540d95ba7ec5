"""Checks a folder of sharded safetensors, which has no index: a reader takes all files there.

Each sealed file names the next one of its save, and the last names the first. That ring shows a
file that is missing, or left over from another save.
"""

from contextlib import suppress
from dataclasses import replace

from ..errors import Damage, Unknown
from ..format import layout, safetensors
from ..format.seal import Seal, SealedFile
from .paths import StoragePath
from .report import MISSING, Report

NO_CHECKSUM = "of safetensors without a seal, only the header and the length can be checked"


def names_in(folder: StoragePath) -> list[str]:
    with suppress(FileNotFoundError, NotADirectoryError):
        return layout.shards(folder.listdir())
    return []


def check(report: Report) -> None:
    """Check the shards' headers and lengths, and give the report one seal for them all."""
    names = report.shards = names_in(report.path)
    seals = {name: seal for name in names if (seal := check_file(report, name))}
    # By the names that they were saved under, since a reader does not mind if those change.
    present = {(seal.id, own_entry(seal).name) for seal in seals.values()}
    for name, seal in seals.items():
        for following in list(seal.data_files)[1:]:
            if (seal.id, following) in present:
                continue
            if following in seals:
                report.add_damage(following, None, f"it is not of the same save as {name}")
            elif following not in names:
                report.add_damage(following, None, MISSING)
    if first := next(iter(seals.values()), None):
        files = {name: own_entry(seal)._replace(name=name) for name, seal in seals.items()}
        # Someone may have put NaN into a file that they have rewritten, or taken it out.
        nan = first.nan if len(seals) == len(names) else None
        report.seal = replace(first, data_files=files, nan=nan)


def check_file(report: Report, name: str) -> Seal | None:
    """Check the header and the length of one safetensors file. Returns its seal, if it has one."""
    with report.checking(name):
        try:
            if seal := safetensors.check((report.path / name).source()):
                return seal
            report.note(NO_CHECKSUM)
        except Unknown as unknown:
            report.note(f"{name}: {unknown}", unrecognized=True)
        report.unchecked.append(name)
    return None


def own_entry(seal: Seal) -> SealedFile:
    """Return what a file's seal says about that file itself."""
    return next(iter(seal.data_files.values()))


def seal_in(folder: StoragePath) -> Seal | None:
    """Return the seal of a folder's shards, if they have one. Storage's errors are raised."""
    for name in names_in(folder):
        with suppress(FileNotFoundError, Damage, Unknown):
            seal = safetensors.check((folder / name).source())
            if seal and seal.nan:  # That holds only while no file has been rewritten.
                check(report := Report(folder))
                return report.seal
            return seal
    return None
