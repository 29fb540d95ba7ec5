"""Parses the text files in and beside a checkpoint. Each check raises Damage or Unknown.

One is the marker, metadata.json, which names the formats of the shards and of the common state.
"""

import json
import re
from typing import Any

from ..errors import Damage, Unknown

_BY_BRIDGE = re.compile(rb"^_target_: megatron\.bridge\.", re.MULTILINE)


def json_object(data: bytes) -> dict[str, Any]:
    try:
        fields = json.loads(data)
    except RecursionError:
        fields = None
    except ValueError as error:
        raise Damage(f"cannot be read ({error})") from None
    if not isinstance(fields, dict):
        raise Unknown("it holds no JSON object")
    return fields


def is_by_bridge(run_config: bytes) -> bool:
    return _BY_BRIDGE.search(run_config) is not None


TORCH_DIST, ZARR = "torch_dist", "zarr"
_MARKER_FIELDS: dict[str, tuple[object, ...]] = {
    "sharded_backend": (TORCH_DIST, ZARR),
    "sharded_backend_version": (1,),
    "common_backend": ("torch",),
    "common_backend_version": (1,),
}


def parse_marker(data: bytes) -> dict[str, object]:
    """Return a marker's fields. Raises Damage if it is no JSON, and Unknown if it is no marker."""
    fields = json_object(data)
    if "sharded_backend" not in fields:
        raise Unknown("it names no sharded_backend")
    return fields


def unknown_marker_fields(fields: dict[str, object], *, new_ones_too: bool) -> dict[str, object]:
    """Return the fields whose values we have not met."""
    return {
        name: value
        for name, value in fields.items()
        if (value not in _MARKER_FIELDS[name] if name in _MARKER_FIELDS else new_ones_too)
    }
