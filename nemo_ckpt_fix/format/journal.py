"""A commit's journal: all that another process needs to finish the commit, or to undo it."""

import json
import os
from typing import NamedTuple

VERSION = 2

#: A file's size and modification time in nanoseconds, which a rename leaves as they are.
Identity = list[int] | None


class Journal(NamedTuple):
    #: The new files, without the marker.
    install: dict[str, Identity]
    #: The old files, without the marker.
    retire: dict[str, Identity]
    version: int = VERSION

    def encode(self) -> bytes:
        return json.dumps(self._asdict()).encode()


def parse(data: bytes) -> Journal:
    """Raises ValueError, with words for the user, unless all of it can be trusted."""
    try:
        content = json.loads(data)
        version = content["version"]
        if type(version) is int and version > VERSION:
            raise NotImplementedError
        install = content["install"]
        if version == 1 and isinstance(content["remove"], list):
            retire = dict.fromkeys(content["remove"])
        else:
            retire = content["retire"]
        names = [*install.keys(), *retire.keys()]
        plain = all(os.path.basename(n) == n and n not in ("", ".", "..") for n in names)
        if version not in (1, VERSION):
            raise ValueError(version)
    except NotImplementedError:
        raise ValueError(f"its format {version} needs a newer nemo_ckpt_fix") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"its journal is damaged ({error!r})") from None
    if not plain:
        raise ValueError("its journal names files outside the checkpoint")
    return Journal(install, retire, version)
