"""Remembers the offsets of Megatron-FSDP's uneven shards, which cost a collective for each tensor.

They follow from the ranks' shapes, so an earlier save's serve while no rank's shapes have changed.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

from ...distributed.lockstep import LockStep
from ...patching.patch import Patch, wraps
from ...patching.wrappers import Call
from .. import context
from ..megatron import common, plans

#: For each call in turn, its tensor's layout and upstream's answer.
_Answers = list[tuple[object, object]]


PREPROCESSING = Patch()
OFFSETS = Patch()


@dataclass
class Chunks:
    #: An earlier save's, if they are to be used again.
    earlier: Iterator[tuple[object, object]] | None
    found: _Answers = field(default_factory=list)
    has_diverged: bool = False


def _layout(tensor: Any) -> object:
    return tensor.device_mesh, tensor.placements, tensor.shape, tensor._local_tensor.shape


def _layouts(node: object, path: tuple[object, ...] = ()) -> Iterator[object]:
    if isinstance(node, dict):
        for key, value in node.items():
            yield from _layouts(value, (*path, key))
    elif hasattr(node, "_local_tensor"):
        yield path, _layout(node)


@wraps("preprocess_fsdp_dtensor_state_dict", PREPROCESSING, optional=True)
def preprocess(call: Call) -> object:
    """Wrap the step before a save or a load, which all ranks of the world make."""
    given = call.arguments
    if not dist.is_initialized() or "raw_state_dict" not in given:
        return call.run()
    # The model decides which of its tensors are split further.
    signature = id(given.get("model")), *_layouts(given["raw_state_dict"])
    step = LockStep("comparing the shards with an earlier save's", errors=common.own_errors())
    memo = step.run(lambda attempt: plans.recall(attempt, attempt.root, "chunks", signature))
    earlier, memo.value = memo.value, None
    result, chunks = _run(call.run, earlier)
    if earlier is not None:
        has_diverged = chunks.has_diverged or len(chunks.found) != len(earlier)
        if step.run(lambda attempt: attempt.round("diverged", has_diverged, max)):
            result, chunks = _run(call.run, None)
    memo.value = chunks.found
    return result


def _run(call: Callable[[], Any], earlier: _Answers | None) -> tuple[Any, Chunks]:
    chunks = Chunks(None if earlier is None else iter(earlier))
    with context.within(chunks=chunks):
        return call(), chunks


@wraps("gather_and_compute_chunk_metadata", OFFSETS, optional=True)
def chunk_metadata(call: Call) -> object:
    if (chunks := context.get().chunks) is None:
        return call.run()
    tensor = call.first_argument
    layout = _layout(tensor)
    if chunks.earlier is None:
        chunk = call.run()
    else:
        then, chunk = next(chunks.earlier, (None, None))
        if then != layout:
            # Its peers would not join a collective now, so a wrong answer must do until all start
            # over. The whole tensor is one that passes upstream's check of the bounds on all ranks.
            chunks.has_diverged = True
            chunk = ChunkStorageMetadata(torch.Size([0] * tensor.ndim), tensor.shape)
    chunks.found.append((layout, chunk))
    return copy.copy(chunk)
