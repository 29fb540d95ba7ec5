"""Tells people what happens: by log lines, by events, and by a summary at exit.

The logger is heard even in a job that never configures logging. Events go to the users' callbacks,
and to a file of JSON lines.
"""

import atexit
import functools
import json
import logging
import os
import re
import sys
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import asdict, dataclass
from typing import Any, Literal

from . import log, settings
from .errors import CheckpointError
from .undo import setting

logger = logging.getLogger("nemo_ckpt_fix")

#: Control characters, line separators, changes of direction and bytes that were no text.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class _LastResort(logging.Handler):
    """Like logging.lastResort, but also for the INFO lines that say what is active and saved."""

    def emit(self, record: logging.LogRecord) -> None:
        if logger.handlers == [self] and not logging.root.handlers:
            print(self.format(record), file=sys.stderr, flush=True)


def printable(text: str) -> str:
    """Escape the characters that a terminal would act on, or that no encoding has."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def listed(names: Iterable[str], most: int = 10) -> str:
    """Join some names for a message, and count those that there is no room for."""
    unique = sorted(set(names))
    rest = f" and {len(unique) - most} more" if len(unique) > most else ""
    return ", ".join(unique[:most]) + rest


def _name_every_line(record: logging.LogRecord) -> bool:
    """Put our name into the message itself, since a job's format may leave the logger's out."""
    lines = map(printable, record.getMessage().rstrip("\n").split("\n"))
    record.msg, record.args = "\n".join(f"[nemo_ckpt_fix] {line}" for line in lines), ()
    return True


logger.addFilter(_name_every_line)
logger.addHandler(_LastResort())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def rank() -> int:
    """Return this process's global rank, from the launcher until torch.distributed knows it."""
    dist = sys.modules.get("torch.distributed")
    if dist is not None and getattr(dist, "is_initialized", bool)():
        return int(dist.get_rank())
    for name in ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"):
        if os.environ.get(name, "").isdigit():
            return int(os.environ[name])
    return 0


def warn_once(text: str, *details: object) -> None:
    """Log a warning, unless the very same one has been given lately."""
    _log(logging.WARNING, text % details)


def error_once(text: str, *details: object) -> None:
    _log(logging.ERROR, text % details)


@functools.lru_cache(maxsize=1024)
def _log(level: int, message: str) -> None:
    logger.log(level, "%s", message)


Kind = Literal[
    "save", "save_failed", "load", "load_failed", "retry", "fallback", "nan", "unread", "divergent"
]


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
    #: The same on all ranks, and in the checkpoint's seal.
    save_id: str = ""


@dataclass(frozen=True)
class LoadRecord:
    path: str
    #: Of the records that all ranks read. 0 if a reader other than ours read them.
    bytes: int
    #: How many of those bytes had no CRC to be checked against.
    unchecked_bytes: int
    total_seconds: float
    retries: int
    #: Of the save that was loaded, or None if it has no seal.
    save_id: str | None = None
    #: The first few files in the checkpoint's folder that the load has not checked.
    unchecked_files: tuple[str, ...] = ()


@dataclass(frozen=True)
class Event:
    kind: Kind
    path: str
    #: Seconds since the epoch.
    time: float
    #: docs/settings.md lists them for each kind.
    details: dict[str, Any]
    #: The same in all events of this process, and in no other's.
    job_id: str = ""


#: Gives the id of the save that this thread is working on, once the ranks have agreed on one.
_save_id: ContextVar[Callable[[], str]] = ContextVar("current save", default=str)


@functools.cache
def _job_id(pid: int) -> str:
    return uuid.uuid4().hex


#: Each callback, with the name of the function that has registered it.
_callbacks: list[tuple[str, Callable[[Any], object]]] = []


def on_save(callback: Callable[[SaveRecord], object]) -> Callable[[], None]:
    """Call `callback(record)` on this rank after each save. Returns a function that stops it."""
    return _register("on_save", callback)


def on_event(callback: Callable[[Event], object]) -> Callable[[], None]:
    """Call `callback(event)` for every event. Returns a function that stops it."""
    return _register("on_event", callback)


def _register(name: str, callback: Callable[[Any], object]) -> Callable[[], None]:
    _callbacks.append((name, callback))

    def remove() -> None:
        with suppress(ValueError):
            _callbacks.remove((name, callback))

    return remove


def _call_back(name: str, record: SaveRecord | Event) -> None:
    for callback in [each for kind, each in _callbacks if kind == name]:
        try:
            callback(record)
        except Exception:
            # It has happened, and the other ranks have been told so.
            logger.exception("rank %d: the %s callback %r failed", rank(), name, callback)


@contextmanager
def within_save(save_id: Callable[[], str]) -> Iterator[None]:
    """Give that id to the events that happen meanwhile."""
    with setting(_save_id, save_id):
        yield


def emit(kind: Kind, path: object, **details: Any) -> None:
    details.setdefault("save_id", _save_id.get()() or None)
    event = Event(kind, str(path), time.time(), details, _job_id(os.getpid()))
    if (file := settings.current().events) and rank() == 0:
        shared = {"kind": kind, "path": event.path, "time": event.time, "job_id": event.job_id}
        line = json.dumps(shared | details)
        try:
            os.makedirs(os.path.dirname(file), exist_ok=True)
            # Without blocking, which a pipe that nobody reads would do.
            with open(
                file, "a", opener=lambda *how: os.open(how[0], how[1] | os.O_NONBLOCK, 0o666)
            ) as out:
                out.write(line + "\n")
        except OSError as error:
            warn_once("cannot append to NEMO_CKPT_FIX_EVENTS: %s", error)
    _call_back("on_event", event)


def failed(kind: Kind, path: object, error: BaseException) -> None:
    """Emit the event for an error, once, however many of our calls the error passes through."""
    if not vars(error).get("_recorded"):
        vars(error)["_recorded"] = True
        emit(kind, path, error=str(error)[:2000], ranks=list(getattr(error, "ranks", ())))


def publish_save(record: SaveRecord, nan: str | None) -> None:
    """Tell of a save that has been committed, and of a parameter in it that holds NaN."""
    if rank() == 0:
        logger.info(
            "saved %r: bytes=%d pause=%.2fs total=%.2fs retries=%d transport=%s",
            record.path, record.bytes, record.pause_seconds, record.total_seconds,
            record.retries, record.transport,
        )  # fmt: skip
    emit("save", **asdict(record))
    _call_back("on_save", record)
    if nan:
        if rank() == 0:
            logger.error("%r is saved, but THE PARAMETER %r HOLDS NaN", record.path, nan)
        emit("nan", record.path, tensor=nan, save_id=record.save_id)


def publish_load(record: LoadRecord) -> None:
    SUMMARY.note_load()
    if rank() == 0:
        checked = "all" if record.bytes and not record.unchecked_bytes else "NOT ALL"
        if record.unchecked_files:
            checked += f" unchecked_files={listed(record.unchecked_files)!r}"
        logger.info(
            "loaded %r: bytes=%d total=%.2fs retries=%d checked=%s",
            record.path, record.bytes, record.total_seconds, record.retries, checked,
        )  # fmt: skip
    emit("load", **asdict(record))


class Summary:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._began = self._safe_until = time.monotonic()
        self._saves, self._pause, self._longest, self._rank = 0, 0.0, 0.0, 0

    def note_load(self) -> None:
        """Start counting unsaved work from now, since a failure would not lose the start-up."""
        if not self._saves:
            self._safe_until = time.monotonic()

    def note_save(self, pause: float, total: float) -> None:
        """Count a save that has just been committed, and was called for `total` seconds ago."""
        import multiprocessing.util

        if not self._saves:  # A child of multiprocessing ends without running atexit's handlers.
            multiprocessing.util.Finalize(None, self.log, exitpriority=99)
        now = time.monotonic()
        self._longest = max(self._longest, now - self._safe_until)
        self._safe_until = max(self._safe_until, now - total)
        self._saves, self._pause, self._rank = self._saves + 1, self._pause + pause, rank()

    def log(self) -> None:
        now = time.monotonic()
        job, longest = now - self._began, max(self._longest, now - self._safe_until)
        if self._saves and self._rank == 0:
            logger.info(
                "summary: saves=%d pause=%.2fs job=%.0fs share=%.2f%% longest_unsaved=%.0fs",
                self._saves, self._pause, job, 100 * self._pause / job, longest,
            )  # fmt: skip
        self.reset()


SUMMARY = Summary()
# Registered at import, so that it runs after the handler that commits the saves in flight.
atexit.register(SUMMARY.log)
os.register_at_fork(after_in_child=SUMMARY.reset)


@contextmanager
def recording_failure(kind: log.Kind, path: object) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        log.failed(kind, path, error)
        raise
