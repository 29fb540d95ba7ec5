"""The package's logger, which is heard even in a job that never configures logging."""

import functools
import logging
import os
import re
import sys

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
    """This process's global rank, from the launcher until torch.distributed knows it."""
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
