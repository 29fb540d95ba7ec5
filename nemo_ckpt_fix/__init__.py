"""Cures for checkpoint crashes, hangs and corruption in NeMo, Megatron-Core and Apex.

Importing this package installs the fixes. It imports neither torch nor the code it patches.
"""

import sys
from collections.abc import Iterable
from typing import Any

from . import settings
from .errors import (
    CheckpointError,
    DamagedCheckpointError,
    NemoCkptFixError,
    PatchError,
    SettingsError,
)
from .fixes import catalog
from .log import Event, SaveRecord, on_event, on_save
from .patching.engine import FixStatus
from .version import __version__

__all__ = [
    "CheckpointError",
    "DamagedCheckpointError",
    "Event",
    "FixStatus",
    "NemoCkptFixError",
    "PatchError",
    "SaveRecord",
    "SettingsError",
    "__version__",
    "install",
    "on_event",
    "on_save",
    "release_memory",
    "status",
    "uninstall",
    "warm_up",
]


def install() -> None:
    """Patch what is imported now, and the rest when it is. Does nothing if already installed."""
    if not catalog.ENGINE.installed:
        settings.reload()
    catalog.ENGINE.install(catalog.chosen(settings.current()), settings.current().strict)


def uninstall() -> None:
    """Put upstream's code back. Other tools' wrappers stay. Finalize async saves first."""
    catalog.ENGINE.uninstall()


def status() -> dict[str, FixStatus]:
    """Return the state of each fix by its name: applied, waiting, skipped or disabled, and why."""
    return catalog.ENGINE.status()


def warm_up(groups: Iterable[Any] | None = None) -> None:
    """Set up the NCCL communicators of these groups (default: the world) while memory is free.

    This is a collective: the members of each group must reach it in the same order.
    """
    from .distributed import headroom

    headroom.warm_up(groups)


def release_memory() -> int:
    """Free the host buffers kept for the next save. Returns their size in bytes."""
    buffers = sys.modules.get(f"{__name__}.transfer.buffers")
    return int(buffers.POOL.release()) if buffers else 0


try:
    install()
except SettingsError as _error:
    # Our own command imports this package before its main() can catch anything.
    if {word.rpartition("/")[2] for word in sys.orig_argv[1:3]} & {__name__, "nemo-ckpt-fix"}:
        print(f"nemo-ckpt-fix: {_error}", file=sys.stderr)
        sys.exit(2)
    raise
