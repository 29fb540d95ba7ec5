"""Copies a state dict's tensors into our pinned slabs, for torch's async_save to plan and write.

torch would rebuild each tensor in new host memory, and work out each DTensor's place anew on the
save's thread, where that takes the GIL from training. Here each one becomes a Frozen, which has its
bytes and its place ready.
"""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import create_default_local_save_plan
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import WriteItem

from ..transfer import buffers, segments
from ..transfer.buffers import POOL, Slab
from ..transfer.drain import Drain, snapshot_of
from ..transfer.segments import Copied

_IMMUTABLE = (bool, int, float, str, bytes, type(None))
_NOTHING = torch.empty(0, device="cpu")


class Frozen(torch.Tensor):
    """Stands for a tensor in a snapshot. torch's planner asks it for its items and its data."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    #: The tensor's WriteItem, but for its key.
    template: WriteItem
    snapshot: "Snapshot"
    data_in_slabs: Copied

    def copied(self) -> Copied:
        self.snapshot.wait()
        return self.data_in_slabs

    def __create_write_items__(self, key: str, _: object) -> list[WriteItem]:
        own = self.template
        return [
            WriteItem(MetadataIndex(key, own.index.offset), own.type, tensor_data=own.tensor_data)
        ]

    def __get_tensor_shard__(self, _: MetadataIndex) -> torch.Tensor:
        """Make a tensor of it again, for a save that stock runs. Ours writes from the slabs."""
        assert self.template.tensor_data is not None
        flat = torch.frombuffer(bytearray().join(self.copied().views), dtype=torch.uint8)
        data = self.template.tensor_data
        return flat.view(data.properties.dtype).view(data.chunk.sizes)


class Snapshot:
    """One state dict, as it was when take() was called."""

    def __init__(self) -> None:
        self._pieces: list[segments.Piece] = []
        self._frozen: list[Frozen] = []
        #: By a tensor's shape, dtype and sharding. A model has few that differ.
        self._templates: dict[object, WriteItem] = {}
        #: The values that we do not know: each with its container, and its key in that.
        self._others: list[tuple[Any, object, object]] = []
        self._slabs: list[Slab] = []
        self._drain: Drain | None = None

    def take(self, state: dict[str, Any], stage: Callable[[dict[str, Any]], Any]) -> dict[str, Any]:
        """Return a copy of a state dict. `stage` is torch's way to copy one, for other values."""
        copy: dict[str, Any] = self._copy(state)
        staged = stage({str(number): each[2] for number, each in enumerate(self._others)})
        for number, (container, key, _) in enumerate(self._others):
            container[key] = staged[str(number)]
        cut = segments.cut(self._pieces)
        self._slabs, self._drain = snapshot_of(cut)
        for segment in cut:
            for piece in segment.pieces:
                assert isinstance(piece.key, int) and isinstance(piece.source, slice)
                self._frozen[piece.key].data_in_slabs.views.append(segment.memory[piece.source])
        self._pieces, self._frozen, self._others = [], [], []
        return copy

    def _copy(self, node: dict[Any, Any] | list[Any]) -> Any:
        copy = node.copy()
        for key, value in node.items() if isinstance(node, dict) else enumerate(node):
            if type(value) in _IMMUTABLE:
                continue
            if type(value) in (dict, OrderedDict, list):
                copy[key] = self._copy(value)
            elif (frozen := self._freeze(value)) is not None:
                copy[key] = frozen
            else:
                self._others.append((copy, key, value))
        return copy

    def _freeze(self, value: Any) -> Frozen | None:
        """Return what stands for a plain tensor or DTensor, or None for any other value."""
        is_sharded = type(value).__name__ == "DTensor" and type(value).__module__.startswith(
            "torch."
        )
        local = value._local_tensor if is_sharded else value
        # With attributes, a tensor may have its own idea of how it is saved.
        if type(local) not in (torch.Tensor, torch.nn.Parameter) or vars(local):
            return None
        if is_sharded and (vars(value) or any(each.is_partial() for each in value.placements)):
            return None
        piece = segments.piece_of(len(self._frozen), buffers.detached(local))
        if piece.framing is None:
            return None
        kind = piece.framing, is_sharded and value._spec
        if (template := self._templates.get(kind)) is None:
            template = self._templates[kind] = _template_of(value)
        frozen: Frozen = torch.Tensor._make_subclass(Frozen, _NOTHING)
        frozen.template, frozen.snapshot = template, self
        frozen.data_in_slabs = Copied(piece.framing, [])
        self._pieces.append(piece)
        self._frozen.append(frozen)
        return frozen

    def wait(self) -> None:
        """Return once the slabs hold all of the snapshot. A part of it may have been on the GPU."""
        if self._drain:
            self._drain.finish()
            self._drain = None

    def release(self) -> None:
        """Keep the slabs for the next save. Call this only once nothing reads them any more."""
        self.wait()
        slabs, self._slabs = self._slabs, []
        POOL.give(slabs)


def _template_of(tensor: torch.Tensor) -> WriteItem:
    """Return a tensor's WriteItem, with the properties that torch's copy on the host would have."""
    (item,) = create_default_local_save_plan({"": tensor}, False).items
    assert item.tensor_data is not None
    properties = dataclasses.replace(
        item.tensor_data.properties, requires_grad=False, pin_memory=False
    )
    return dataclasses.replace(
        item, tensor_data=dataclasses.replace(item.tensor_data, properties=properties)
    )
