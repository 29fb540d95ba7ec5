"""Megatron-FSDP's offsets of uneven shards, for which each save makes a collective for each tensor.

They follow from the ranks' shapes, so an earlier save's serve while no rank's shapes have changed.
"""

import copy
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch.distributed as dist

from ...distributed import memo
from ...distributed.lockstep import LockStep
from ...errors import CheckpointError
from ...patching import gates
from ..megatron import calls


class _Chunks(NamedTuple):
    #: For each call in turn, its tensor's layout and upstream's answer.
    found: list[tuple[object, object]]
    #: The same of an earlier save, if they are to be used again.
    earlier: Iterator[tuple[object, object]] | None


_chunks: ContextVar[_Chunks | None] = ContextVar("chunks", default=None)


def _layout(tensor: Any) -> object:
    return tensor.device_mesh, tensor.placements, tensor.shape, tensor._local_tensor.shape


def _layouts(node: object, path: tuple[object, ...] = ()) -> Iterator[object]:
    if isinstance(node, dict):
        for key, value in node.items():
            yield from _layouts(value, (*path, key))
    elif hasattr(node, "_local_tensor"):
        yield path, _layout(node)


def preprocess(wrapped: Any, instance: None, args: Any, kwargs: Any) -> Any:
    """Wrap the step before a save or a load, which all ranks of the world make."""
    given = gates.bind(wrapped, args, kwargs).arguments
    if not dist.is_initialized() or "raw_state_dict" not in given:
        return wrapped(*args, **kwargs)
    # The model decides which of its tensors are split further.
    signature = id(given.get("model")), *_layouts(given["raw_state_dict"])
    step = LockStep("comparing the shards with an earlier save's", error=calls.own_errors())
    entry = step.run(lambda attempt: memo.recall(attempt, attempt.root, "chunks", signature))
    earlier, entry.value = entry.value, None
    token = _chunks.set(chunks := _Chunks([], None if earlier is None else iter(earlier)))
    try:
        result = wrapped(*args, **kwargs)
    finally:
        _chunks.reset(token)
    entry.value = chunks.found
    return result


def chunk_metadata(wrapped: Any, instance: None, args: Any, kwargs: Any) -> Any:
    if (chunks := _chunks.get()) is None:
        return wrapped(*args, **kwargs)
    layout = _layout(gates.first_argument(wrapped, args, kwargs))
    if chunks.earlier is None:
        chunk = wrapped(*args, **kwargs)
    else:
        then, chunk = next(chunks.earlier, (None, None))
        if then != layout:
            raise CheckpointError(
                "Megatron-FSDP has split the same tensors in another way than at an earlier save."
                " Set NEMO_CKPT_FIX_DISABLE=plan_reuse"
            )
    chunks.found.append((layout, chunk))
    return copy.copy(chunk)
