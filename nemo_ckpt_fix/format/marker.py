"""The marker, metadata.json: it names the formats of the shards and of the common state."""

import json
from pathlib import Path

from .layout import MARKER
from .names import check_name

_MOST_BYTES = 1 << 20
_FIELDS: dict[str, tuple[object, ...]] = {
    "sharded_backend": ("torch_dist", "zarr"),
    "sharded_backend_version": (1,),
    "common_backend": ("torch",),
    "common_backend_version": (1,),
}


def backend(folder: Path) -> str:
    """Raises ValueError if the marker is damaged."""
    with open(folder / MARKER, "rb") as stream:
        data = stream.read(_MOST_BYTES)
    try:
        fields = json.loads(data.decode())
    except RecursionError:
        fields = None
    if not isinstance(fields, dict) or not isinstance(fields.get("sharded_backend"), str):
        raise ValueError("it names no sharded_backend")
    for name, value in fields.items():
        check_name(name, _FIELDS)
        # Megatron's formats have only ever had one version. Another's may have more.
        if name in _FIELDS and (isinstance(value, str) or _is_megatrons(fields)):
            check_name(str(value), list(map(str, _FIELDS[name])))
    return str(fields["sharded_backend"])


def _is_megatrons(fields: dict[str, object]) -> bool:
    return fields["sharded_backend"] in _FIELDS["sharded_backend"]
