"""Checks a checkpoint's index, marker and common state.

Each check adds its findings to a report.
"""

from contextlib import suppress

from ..errors import Damage, Unknown
from ..format import index, layout, parser, pickles, seal, text
from ..format.layout import COMMON, INDEX, MARKER
from ..format.seal import Checksum
from . import shards
from .commit import pending
from .paths import StoragePath
from .report import MISSING, Report

NOT_ITS_OWN = "is not this save's, but would be loaded in place of the common state in the index"


def check(report: Report) -> bool:
    """Check all three. Returns whether the checkpoint has an index that lists records."""
    folder, of_index = report.path, Report(report.path)
    check_index(of_index)
    if of_index.shards:
        report.merge(of_index)
        report.seal = of_index.seal
        return report.seal is not None
    fields: dict[str, object] = {}
    with report.checking(MARKER):
        if not (has_marker(folder) or ((folder / MARKER).exists() and _is_megatrons(of_index))):
            return _check_without_marker(report, of_index)
        fields = check_marker(report, _megatrons_seal(of_index))
        if (backend := fields["sharded_backend"]) != text.TORCH_DIST and not of_index.seal:
            report.note(f"the {backend} format has no checksums: only its completeness was checked")
            if backend == text.ZARR:
                check_common(report, in_index=False)
            return False
    report.merge(of_index)
    report.seal = of_index.seal
    with report.checking(COMMON):
        in_index = of_index.ok and is_common_state_in_index(report)
        # Releases that write a common.pt say so in the marker.
        is_promised = _megatrons_seal(report) or "common_backend" in fields
        if (of_index.ok and not in_index and is_promised) or (folder / COMMON).exists():
            check_common(report, in_index=in_index)
    return of_index.ok


def has_marker(folder: StoragePath) -> bool:
    """Say whether a folder's metadata.json reads as Megatron's. Trainers use that name too."""
    with suppress(FileNotFoundError, NotADirectoryError):
        return b"sharded_backend" in (folder / MARKER).open_source().read(0, 4096)
    return False


def _is_megatrons(of_index: Report) -> bool:
    """Say whether a checkpoint's other files show that it needs a marker."""
    if of_index.seal:
        return _megatrons_seal(of_index) is not None
    return (of_index.path / COMMON).exists() or is_common_state_in_index(of_index)


def _check_without_marker(report: Report, of_index: Report) -> bool:
    folder = report.path
    if stage := pending(folder):
        stage.check_journal()
        raise Unknown(
            f"{MISSING}: a commit was cut short; a load or save with nemo_ckpt_fix will finish it"
        )
    if _is_megatrons(of_index):
        raise Damage(f"{MISSING}: the save did not finish")
    names = folder.listdir()
    report.unchecked += {MARKER, COMMON}.intersection(names)
    if not (folder / INDEX).exists():
        if not layout.indexes_of_ranks(names):
            raise Damage(f"{MISSING}: the save did not finish")
        report.note("each rank has an index of its own, so nothing shows whether all have saved")
        return True
    report.seal = of_index.seal
    report.note("it is in torch's own format, which has no marker")
    report.merge(of_index)
    return of_index.ok


def find_seal(report: Report) -> None:
    """Set the report's seal, without reading the pickle before it. Shards have no index."""
    with report.checking(INDEX):
        try:
            with (report.path / INDEX).open() as stream:
                report.seal = seal.read(stream)
        except FileNotFoundError:
            shards.check(report)
            if not report.shards:
                raise
        except Unknown as unknown:
            report.note(f"{INDEX}: {unknown}; it was checked as if it had none", unrecognized=True)


def seal_in(folder: StoragePath) -> seal.Seal | None:
    """Return a checkpoint's seal, if it has one that can be read. Storage's errors are raised."""
    try:
        with (folder / INDEX).open() as stream:
            return seal.read(stream)
    except FileNotFoundError:
        return shards.seal_in(folder)
    except (NotADirectoryError, Damage, Unknown):
        return None


def check_index(report: Report) -> None:
    """Check the index against its seal. Without one, all that it has to be is a pickle."""
    find_seal(report)
    if not report.ok or report.shards:
        return
    with report.checking(INDEX), (report.path / INDEX).open() as stream:
        if report.seal is None:
            end = pickles.find_end(stream)
            if not report.unrecognized:  # A seal may have lost its tail.
                report.seal = seal.read_at(stream, end)
        if report.seal and (sealed := report.seal.small_files.get(INDEX)):
            source = (report.path / INDEX).source()
            if sealed.size > source.size or source.crc(0, sealed.size) != sealed.crc:
                raise Damage("it has changed since it was sealed (wrong CRC)")


def check_marker(report: Report, sealed: seal.Seal | None = None) -> dict[str, object]:
    """Return the marker's fields. Raises Damage or Unknown."""
    data = (report.path / MARKER).read()
    fields = text.parse_marker(data)
    as_sealed = sealed and sealed.small_files.get(MARKER) == Checksum.of(data)
    if not as_sealed and (unknown := text.unknown_marker_fields(fields, new_ones_too=bool(sealed))):
        # It has no room for a save's id, so an edit cannot be told from damage.
        if sealed:
            raise Unknown(f"it has changed since the save, and now says {unknown!r:.200}")
        report.note(f"{MARKER} says {unknown!r:.200}, which we have not met", unrecognized=True)
    return fields


def _megatrons_seal(report: Report) -> seal.Seal | None:
    """Return the seal if it knows Megatron's files. Converters add those to torch's own format."""
    return report.seal if report.seal and MARKER in report.seal.small_files else None


def is_common_state_in_index(report: Report) -> bool:
    if sealed := _megatrons_seal(report):
        return COMMON not in sealed.small_files
    with suppress(FileNotFoundError), (report.path / INDEX).open() as stream:
        return index.holds_common_state(stream)
    return False


def check_common(report: Report, *, in_index: bool) -> None:
    """Check common.pt against the report's seal. People edit it, which drops the save's id."""
    sealed = _megatrons_seal(report)
    with report.checking(COMMON):
        source = (report.path / COMMON).source()
        expected = sealed and sealed.small_files.get(COMMON)
        if expected and expected.size == source.size and expected.crc == source.crc(0, source.size):
            return
        ending = source.read(max(source.size - seal.STAMP_BYTES, 0), seal.STAMP_BYTES)
        if sealed and (save_id := seal.stamp_in(ending)):
            raise Damage(parser.WRONG_CRC if save_id == sealed.id else "it is another save's")
        if in_index:
            report.has_stray_common_state = True
            raise Unknown(NOT_ITS_OWN)
        parser.check_record(source, 0, source.size)
        if sealed:
            report.note(f"{COMMON} has been rewritten since the save")
