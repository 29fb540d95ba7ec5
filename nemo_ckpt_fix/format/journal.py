"""Reads and writes a commit's journal, which has all that another process needs to finish it."""

import json
import os
from typing import NamedTuple

from ..errors import Damage, Unknown

VERSION = 3

#: A file's size and CRC. Up to version 2, its size and its modification time in nanoseconds.
Identity = list[int] | None


class Journal(NamedTuple):
    #: The new files, without the marker.
    install: dict[str, Identity]
    #: The old files that have to go, without the marker.
    retire: dict[str, Identity]
    version: int = VERSION

    def encode(self) -> bytes:
        return json.dumps(self._asdict()).encode()


def parse(data: bytes) -> Journal:
    """Read a journal of any version so far. Raises Damage or Unknown."""
    try:
        content = json.loads(data)
        version = content["version"]
        if type(version) is int and version > VERSION:
            raise Unknown(f"its format {version} needs a newer nemo_ckpt_fix")
        install = content["install"]
        if version == 1 and isinstance(content["remove"], list):
            retire = dict.fromkeys(content["remove"])
        else:
            retire = content["retire"]
        names = [*install.keys(), *retire.keys()]
        plain = all(os.path.basename(n) == n and n not in ("", ".", "..") for n in names)
        if version not in (1, 2, VERSION):
            raise ValueError(version)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise Damage(f"its journal is damaged ({error!r})") from None
    if not plain:
        raise Unknown("its journal names files outside the checkpoint")
    return Journal(install, retire, version)
