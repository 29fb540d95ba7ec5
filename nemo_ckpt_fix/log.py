"""The package's logger, which is heard even in a job that never configures logging."""

import logging
import os
import sys

logger = logging.getLogger("nemo_ckpt_fix")


class _LastResort(logging.Handler):
    """Like logging.lastResort, but also for the INFO lines that say what is active and saved."""

    def emit(self, record: logging.LogRecord) -> None:
        if logger.handlers == [self] and not logging.root.handlers:
            print(f"[nemo_ckpt_fix] {self.format(record)}", file=sys.stderr, flush=True)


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


_warned: set[str] = set()


def warn_once(text: str, *details: object) -> None:
    """Once in a process for each text, whatever the details."""
    if text not in _warned:
        _warned.add(text)
        logger.warning(text, *details)
