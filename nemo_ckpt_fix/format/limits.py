"""How large each file may be that is read whole, by us or by upstream. Data files have no limit."""

import errno
import posixpath

from .layout import COMMON, INDEX, MANIFEST, MARKER, NOTE, SPARED_PREFIX

_MIB, _GIB = 1 << 20, 1 << 30

_BY_NAME = {
    INDEX: 16 * _GIB,
    COMMON: 16 * _GIB,
    MANIFEST: 256 * _MIB,
    MARKER: _MIB,
    NOTE: _MIB,
    "commit.json": 64 * _MIB,
    "latest_checkpointed_iteration.txt": _MIB,
    "latest_train_state.pt": 64 * _MIB,
    "train_state.pt": 64 * _MIB,
    "run_config.yaml": 64 * _MIB,
    "args.json": 64 * _MIB,
    "ckpt_contents.json": 64 * _MIB,
    "fsdp_config.json": 64 * _MIB,
    "io.json": 64 * _MIB,
    "training_info.json": 64 * _MIB,
}


class Refused(OSError):
    """A file is past its limit, or is no regular file. That proves nothing about its checkpoint."""


def check(path: str, size: int) -> None:
    """Raise Refused if a file of that name must not have that size."""
    name = posixpath.basename(path)
    limit = _MIB if name.startswith(SPARED_PREFIX) else _BY_NAME.get(name)
    if limit is not None and size > limit:
        text = f"it has {size:,} bytes, and the limit for such a file is {limit // _MIB:,} MiB"
        raise Refused(errno.EFBIG, text, path)
