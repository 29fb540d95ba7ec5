"""The marker, metadata.json: it names the formats of the shards and of the common state."""

import json
from pathlib import Path

from .layout import MARKER

_MOST_BYTES = 1 << 20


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
    return str(fields["sharded_backend"])
