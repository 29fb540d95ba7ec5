"""Does the little that is needed around a save or a load that stock runs."""

from contextlib import suppress

from torch.distributed.checkpoint import FileSystemReader
from torch.distributed.checkpoint.planner import LoadPlan

from .. import log, settings
from ..errors import combine
from ..format import layout, parser
from ..format.layout import INDEX
from ..storage import small_files
from ..storage.paths import StoragePath
from ..storage.report import Problem, check_twice, damage_error
from ..transfer.reader import Reader, Record
from .reader import records_of


def remove_outdated_index(folder: StoragePath, rank: int) -> None:
    """Remove our index, once stock has saved in its directory with an index for each rank.

    A load would prefer ours, which places its records elsewhere than stock has just put them.
    """
    try:
        seal = small_files.seal_in(folder) if (folder / f"__{rank}{INDEX}").exists() else None
        if seal and (folder / INDEX).delete():
            for name, parts in layout.data_files(list(seal.data_files)).items():
                if parts.tag:  # Stock's names are the new save's by now.
                    (folder / name).delete()
    except OSError as error:
        log.logger.error("%r: the earlier save's index stays: %s", str(folder), error)


def check_what_was_read(
    reader: FileSystemReader, folder: StoragePath, plan: LoadPlan, *, reads_as_stock: bool
) -> None:
    """Raise DamagedCheckpointError if the records that a reader has just read are damaged.

    Afterwards, because a reader may fetch its files as it goes. It may also have deleted them
    again, decode them, or read others. So unless it `reads_as_stock`, the only proof is a
    torch.save record that lies where the index says, and has the wrong CRC.
    """
    problem = None
    with suppress(OSError, AttributeError, LookupError, TypeError):  # It keeps them its own way.
        problem = _first_damage(reader, folder, plan, reads_as_stock)
    if problem is None:
        return
    error = damage_error(folder, problem)
    if not settings.current().salvage:
        raise combine(str(error), (log.rank(),), [error])
    log.logger.warning("%s. It is loaded all the same (NEMO_CKPT_FIX_SALVAGE)", error)


def _first_damage(
    reader: FileSystemReader, folder: StoragePath, plan: LoadPlan, reads_as_stock: bool
) -> Problem | None:
    index = check_twice(folder, small_files.check_index)
    if reads_as_stock and index.damage and not index.damage.is_absence:
        return index.damage
    records = records_of(reader, plan.items, index.seal)
    present = {name for name in {each.file for each in records} if (folder / name).exists()}
    records = [each for each in records if each.file in present]
    for record in records:
        record.items = []
    Reader(folder, None).read(records)
    for record in records:
        if record.problem and (reads_as_stock or _has_wrong_crc(record)):
            return Problem(record.file, record.key, record.problem)
    return None


def _has_wrong_crc(record: Record) -> bool:
    is_another_saves = record.problem == parser.NOT_AS_SEALED and record.layout is not None
    return record.problem == parser.WRONG_CRC or is_another_saves
