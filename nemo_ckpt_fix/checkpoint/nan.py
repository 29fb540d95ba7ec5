"""Looks for NaN in the parameters that a save is given, on their own device."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch

from ..log import logger, rank, warn_once

#: Where the frameworks keep the model. Optimizer state is left out, since its padding may be NaN.
_MODEL = re.compile(r"model\d*|(sharded_)?state_dict")
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_PLAIN = (torch.Tensor, torch.nn.Parameter)
#: A batch of float32 takes at most 16 MiB.
_SHORT, _BATCH = 16384, 256

#: A tensor's name, its data, and whether it is known to be a parameter.
_Leaf = tuple[str, torch.Tensor, bool]


class Search(NamedTuple):
    """The result of a look for NaN, on one rank or joined over all."""

    #: A parameter that holds NaN.
    name: str = ""
    has_searched: bool = False
    #: There may be NaN in a parameter, though none is named.
    is_in_doubt: bool = False

    def join(self, other: "Search") -> "Search":
        return Search(
            self.name or other.name,
            self.has_searched or other.has_searched,
            self.is_in_doubt or other.is_in_doubt,
        )

    @property
    def proved(self) -> str | None:
        """Return the parameter that holds NaN, "" if none does, or None if we cannot tell."""
        return self.name or ("" if self.has_searched and not self.is_in_doubt else None)


class FlatModel(NamedTuple):
    """A state dict whose tensors at the top level are the model's."""

    state: Mapping[str, object]


def search(state: object) -> Search:
    """Search this rank's share of the model, unless this is given the result of that already."""
    if isinstance(state, Search):
        return state
    try:
        leaves = _model(state)
        parameters = [leaf for leaf in leaves if leaf[2]]
        with torch.no_grad():
            found = [_first_with_nan(group) for group in _grouped(parameters or leaves)]
    except Exception as error:  # Such as a full GPU. The save does not depend on this.
        logger.debug("rank %d: not looking for NaN: %r", rank(), error)
        return Search(is_in_doubt=True)
    name = max(found, default="")
    if name and not parameters:  # A buffer may hold NaN on purpose.
        warn_once("%r holds NaN, and the state dict does not show whether it is a parameter", name)
        return Search(is_in_doubt=True)
    return Search(name, has_searched=bool(found))


def _model(state: object) -> list[_Leaf]:
    leaves: list[_Leaf] = []
    is_flat = isinstance(state, FlatModel)
    entries = state.state if isinstance(state, FlatModel) else state
    for key, value in entries.items() if isinstance(entries, Mapping) else ():
        if _MODEL.fullmatch(str(key)) or (is_flat and isinstance(value, torch.Tensor)):
            _collect(value, str(key), leaves)
    return leaves


def _collect(node: object, name: str, leaves: list[_Leaf]) -> None:
    if hasattr(node, "replica_id"):  # One of Megatron's sharded objects.
        name, node = getattr(node, "key", name), getattr(node, "data", None)
    if type(node) is torch.nn.Parameter:
        leaves.append((name, node, True))
    elif isinstance(node, torch.Tensor):
        local = getattr(node, "_local_tensor", node)  # Only parameters are DTensors.
        leaves.append((name, local, local is not node or isinstance(node, torch.nn.Parameter)))
    elif isinstance(node, Mapping):
        for key, value in node.items():
            _collect(value, f"{name}.{key}", leaves)
    elif isinstance(node, list):
        for number, value in enumerate(node):
            _collect(value, f"{name}.{number}", leaves)


def _grouped(leaves: list[_Leaf]) -> list[list[_Leaf]]:
    """Group tensors by device and dtype, as the kernels that take many at once need them."""
    groups: dict[tuple[torch.device, torch.dtype], list[_Leaf]] = defaultdict(list)
    for leaf in leaves:
        tensor = leaf[1]
        if type(tensor) in _PLAIN and tensor.layout is torch.strided and tensor.numel():
            groups[tensor.device, tensor.dtype].append(leaf)
    return [
        group
        for (device, dtype), group in groups.items()
        if device.type != "meta" and dtype in _DTYPES
    ]


def _first_with_nan(leaves: list[_Leaf]) -> str:
    tensors = [tensor for _, tensor, _ in leaves]
    if not any(_hold_nan(_fewer(tensors))):
        return ""
    return leaves[_hold_nan(tensors).index(True)][0]


def _fewer(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Reduce short vectors in batches. They are most of a model's tensors, and each costs time."""
    short: list[torch.Tensor] = []
    others: list[torch.Tensor] = []
    for tensor in tensors:
        (short if tensor.ndim == 1 and tensor.numel() <= _SHORT else others).append(tensor)
    batches = (short[start : start + _BATCH] for start in range(0, len(short), _BATCH))
    return others + [torch.cat(batch).max() for batch in batches]


def _hold_nan(tensors: list[torch.Tensor]) -> list[bool]:
    if tensors[0].is_cuda:
        # A sum of magnitudes is NaN only if one of them is: infinities add up to infinity.
        results = torch._foreach_norm(tensors, 1)
    else:
        results = tuple(tensor.max() for tensor in tensors)
    return torch.stack(results).cpu().isnan().tolist()
