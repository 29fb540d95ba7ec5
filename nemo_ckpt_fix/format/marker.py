"""The marker, metadata.json: it names the formats of the shards and of the common state."""

from ..errors import Unknown
from . import text

TORCH_DIST, ZARR = "torch_dist", "zarr"
_KNOWN: dict[str, tuple[object, ...]] = {
    "sharded_backend": (TORCH_DIST, ZARR),
    "sharded_backend_version": (1,),
    "common_backend": ("torch",),
    "common_backend_version": (1,),
}


def parse(data: bytes) -> dict[str, object]:
    """Return a marker's fields. Raises Damage if it is no JSON, and Unknown if it is no marker."""
    fields = text.json_object(data)
    if "sharded_backend" not in fields:
        raise Unknown("it names no sharded_backend")
    return fields


def unknown_fields(fields: dict[str, object], *, new_ones_too: bool) -> dict[str, object]:
    """Return the fields whose values we have not met."""
    return {
        name: value
        for name, value in fields.items()
        if (value not in _KNOWN[name] if name in _KNOWN else new_ones_too)
    }
