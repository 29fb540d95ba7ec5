"""Checks safetensors files.

They have no checksum, so only their header and length can be checked.
"""

from ..errors import Damage, Unknown
from . import text
from .parser import Readable

SUFFIX = ".safetensors"
INDEX_SUFFIX = ".safetensors.index.json"
#: The format's own limit.
MAX_HEADER_BYTES = 100_000_000


def check(source: Readable) -> None:
    """Check that a file is as long as its header says. Raises Damage or Unknown."""
    length = int.from_bytes(source.read(0, 8), "little")
    if length > MAX_HEADER_BYTES or 8 + length > source.size:
        raise Damage(f"its header is cut short or garbled, in a file of {source.size} bytes")
    header = text.json_object(source.read(8, length))
    try:
        ends = [each["data_offsets"][1] for name, each in header.items() if name != "__metadata__"]
        size = 8 + length + max(ends, default=0)
    except (LookupError, TypeError):
        raise Unknown("its header is not one that we know") from None
    if size != source.size:
        raise Damage(f"it has {source.size} bytes, and its header says {size}")


def files_in(index: Readable) -> set[str]:
    """Return the names of the files that an index lists. Raises Damage or Unknown."""
    if index.size > MAX_HEADER_BYTES:
        raise Unknown(f"it has more than {MAX_HEADER_BYTES} bytes")
    places = text.json_object(index.read(0, index.size)).get("weight_map")
    if not isinstance(places, dict):
        raise Unknown("it has no weight_map")
    return {str(name) for name in places.values()}
