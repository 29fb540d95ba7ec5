"""Finds the small values that differ between ranks under one key, of which a save keeps only one.

torch takes every value that is not sharded for a replica. An RNG state is none. Values are compared
by their content, since equal ones need not pickle alike. A class that we do not know is left out.
"""

import hashlib
import io
import sys
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch.distributed.checkpoint.planner import WriteItemType

from .. import log
from ..distributed.attempt import Attempt
from ..errors import Unknown
from ..transfer import buffers
from .snapshot import Frozen

#: The largest tensor, array or string that is compared. The usual RNG states have 5 KiB or less.
_SMALL = 16 << 10
#: The most values within one object. Python's RNG state has 625.
_MOST_VALUES = 4096
#: How many tensors come from a GPU in one copy, which takes at most 4 MiB there.
_BATCH = 256
_LITERALS = (bool, int, float, complex, type(None), torch.dtype)
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_DIGEST = 12
_MOST_KEYS = 100


class _Seen(NamedTuple):
    """What some ranks hold."""

    #: By key, a number or None as it is, and a digest of any other value.
    digests: dict[str, object]
    #: The keys for which they do not all hold the same.
    divergent: set[str]

    def join(self, other: "_Seen") -> "_Seen":
        ours = self.digests
        differing = {
            key for key, digest in other.digests.items() if ours.get(key, digest) != digest
        }
        return _Seen(ours | other.digests, self.divergent | other.divergent | differing)


def find(values: Mapping[str, object], index: object, attempt: Attempt) -> list[str]:
    """List the keys whose values differ between ranks. This is a collective.

    `values` is this rank's flattened state dict, and `index` is the save's Metadata.
    """
    entries = getattr(index, "state_dict_metadata", {})
    # A planner may save a plain tensor under another key, or as one of several chunks.
    kept_once = {
        key: value for key, value in values.items()
        if key in entries and len(getattr(entries[key], "chunks", ())) <= 1
    }  # fmt: skip
    try:
        digests = _digests(kept_once)
    except Exception as error:  # Such as a full GPU. The save does not depend on this.
        log.logger.debug("rank %d: not comparing small values: %r", log.rank(), error)
        digests = {}
    seen: _Seen = attempt.round(
        "small values", _Seen(digests, set()), _Seen.join, lambda all_, _: all_._replace(digests={})
    )
    return sorted(seen.divergent)


def report(path: object, keys: list[str]) -> None:
    if log.rank() == 0:
        log.warn_once(
            "the ranks have different values under %s, and ONLY ONE RANK'S IS SAVED. To keep each"
            " rank's, put its number into the key", log.listed(map(repr, keys)),
        )  # fmt: skip
    log.emit("divergent", path, keys=keys[:_MOST_KEYS])


def _digests(values: Mapping[str, object]) -> dict[str, object]:
    numbers: dict[str, object] = {}
    contents: dict[str, bytes] = {}
    tensors: dict[object, dict[str, torch.Tensor]] = defaultdict(dict)
    for key, value in values.items():
        if type(value) in _LITERALS and value == value:  # Not so for NaN.
            numbers[key] = value
        elif not isinstance(value, torch.Tensor):
            try:
                contents[key] = _content(value, [_MOST_VALUES])
            except (Unknown, RecursionError):
                continue
        elif isinstance(value, Frozen):
            views = value.copied().views
            if value.template.type is WriteItemType.TENSOR and sum(map(len, views)) <= _SMALL:
                contents[key] = b"".join(views)
        elif _is_small(value):
            tensors[value.device, value.dtype][key] = value
    for alike in tensors.values():
        keys = list(alike)
        for batch in (keys[start : start + _BATCH] for start in range(0, len(keys), _BATCH)):
            contents.update(zip(batch, _bytes_of([alike[key] for key in batch]), strict=True))
    return numbers | {key: _digest(data) for key, data in contents.items()}


def _digest(data: bytes) -> bytes:
    return data if len(data) <= _DIGEST else hashlib.blake2b(data, digest_size=_DIGEST).digest()


def _is_small(tensor: torch.Tensor) -> bool:
    """Say whether a tensor is small, and plain: a subclass may be a shard, as a DTensor is."""
    if type(tensor) not in _PLAIN or tensor.layout is not torch.strided or tensor.is_quantized:
        return False
    return 0 < tensor.nbytes <= _SMALL and (tensor.is_cpu or tensor.is_cuda)


def _bytes_of(tensors: list[torch.Tensor]) -> list[bytes]:
    """Return the content of some tensors of one dtype, on one device."""
    with torch.no_grad():
        flat = torch._utils._flatten_dense_tensors(tensors)
        joined = flat.cpu().resolve_conj().resolve_neg().contiguous()
    stream = io.BytesIO(buffers.host_view(joined))
    return [stream.read(each.nbytes) for each in tensors]


def _content(value: object, budget: list[int]) -> bytes:
    """Return bytes that are the same for equal values. Raises Unknown for any other class.

    `budget` holds how many more values may be looked at.
    """
    budget[0] -= 1
    if budget[0] < 0:
        raise Unknown
    if isinstance(value, _LITERALS):
        return (hex(value) if isinstance(value, int) else repr(value)).encode()
    if isinstance(value, io.BytesIO):
        value = value.getvalue()
    if isinstance(value, str | bytes) and len(value) <= _SMALL:
        return ascii(value).encode()
    if isinstance(value, torch.Tensor) and _is_small(value):
        return _bytes_of([value])[0]
    if isinstance(value, list | tuple):
        return b"(%s)" % b",".join(_content(each, budget) for each in value)
    if isinstance(value, dict | set | frozenset):
        members = value.items() if isinstance(value, dict) else value
        return b"{%s}" % b",".join(sorted(_content(each, budget) for each in members))
    numpy = sys.modules.get("numpy")
    is_array = numpy is not None and isinstance(value, numpy.ndarray | numpy.generic)
    if is_array and value.nbytes <= _SMALL and value.dtype.kind in "biufc":  # type: ignore[attr-defined]
        return bytes(value.tobytes())  # type: ignore[attr-defined]
    raise Unknown
