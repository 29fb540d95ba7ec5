"""The record of a finished save: one log line, and the callbacks that users register."""

from collections.abc import Callable
from dataclasses import dataclass

from .log import logger, rank


@dataclass(frozen=True)
class SaveRecord:
    path: str
    #: Tensor and object data that all ranks wrote. 0 if a writer other than ours wrote it.
    bytes: int
    #: How long this rank's training waited for the save, finalization included.
    pause_seconds: float
    #: From the call to save() until the checkpoint was complete.
    total_seconds: float
    #: Attempts repeated by all ranks, plus files rewritten by any.
    retries: int
    #: What carried the metadata: "gloo", "nccl" (gloo could not connect) or "local" (one rank).
    transport: str


@dataclass(frozen=True)
class LoadRecord:
    path: str
    #: Of the records that all ranks read. 0 if a reader other than ours read them.
    bytes: int
    #: How many of those bytes had no CRC to be checked against.
    unchecked_bytes: int
    total_seconds: float
    retries: int


_callbacks: list[Callable[[SaveRecord], object]] = []


def on_save(callback: Callable[[SaveRecord], object]) -> Callable[[], None]:
    """Call `callback(record)` on this rank after each save. Returns a function that stops it."""
    _callbacks.append(callback)

    def remove() -> None:
        if callback in _callbacks:
            _callbacks.remove(callback)

    return remove


def publish(record: SaveRecord) -> None:
    if rank() == 0:
        logger.info(
            "saved %r: bytes=%d pause=%.2fs total=%.2fs retries=%d transport=%s",
            record.path, record.bytes, record.pause_seconds, record.total_seconds,
            record.retries, record.transport,
        )  # fmt: skip
    for callback in list(_callbacks):
        try:
            callback(record)
        except Exception:
            # The checkpoint is complete, and the other ranks have been told so.
            logger.exception("rank %d: the on_save callback %r failed", rank(), callback)


def publish_load(record: LoadRecord) -> None:
    if rank() == 0:
        checked = "all" if record.bytes and not record.unchecked_bytes else "NOT ALL"
        logger.info(
            "loaded %r: bytes=%d total=%.2fs retries=%d checked=%s",
            record.path, record.bytes, record.total_seconds, record.retries, checked,
        )  # fmt: skip
