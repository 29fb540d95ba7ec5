"""Stand-ins for the classes in an index, which refuse what torch's own would refuse."""

import operator
import re
from typing import Any

from .names import check_name
from .records import DTYPES
from .unpickler import Stub, stub_class

#: An index has several of these for each record, so they are plain classes, which unpickle fast.
_DATACLASSES = (
    "Metadata", "MetadataIndex", "_StorageInfo", "TensorStorageMetadata", "ChunkStorageMetadata",
    "WriteItem", "TensorWriteData",
)  # fmt: skip
_DCP = "torch.distributed.checkpoint"
_KNOWN = frozenset({
    *(f"{_DCP}.metadata.{name}" for name in (
        "Metadata", "MetadataIndex", "TensorStorageMetadata", "BytesStorageMetadata",
        "ChunkStorageMetadata", "TensorProperties", "StorageMeta", "_MEM_FORMAT_ENCODING",
    )),
    *(f"{_DCP}.planner.{name}" for name in (
        "SavePlan", "WriteItem", "WriteItemType", "TensorWriteData", "BytesIOWriteData",
    )),
    *(f"torch.{name}" for name in ("Size", "serialization._get_layout", *DTYPES)),
    f"{_DCP}.filesystem._StorageInfo", f"{_DCP}.filesystem._StoragePrefix",
    "pathlib.PosixPath", "pathlib._local.PosixPath", "collections.OrderedDict",
    "megatron.core.dist_checkpointing.strategies.torch.MCoreMetadata",
    "megatron.core.dist_checkpointing.strategies.torch.MCoreSavePlan",
})  # fmt: skip


class _Properties(Stub):
    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            state = [state[name] for name in ("dtype", "layout")]
        elif len(state) != 5 or not state[3].name.endswith("_MEM_FORMAT_ENCODING"):
            raise ValueError("a tensor's properties are garbled")
        elif state[3].args not in ((0,), (1,), (2,)):
            raise ValueError("a tensor's memory format is garbled")
        check_name(state[1].args[0], ["torch.strided"])
        self.dtype = str(state[0].name).rpartition(".")[2]


def lookup(module: str, name: str) -> Any:
    path = f"{module}.{name}"
    if path not in _KNOWN:
        check_name(path, _KNOWN)
        _check_pairing(module, name)
    if path == "torch.Size":
        return lambda items: tuple(map(operator.index, items))
    if module == "torch" and name in DTYPES:
        return stub_class(module, name)()
    members: dict[str, Any] = {"name": path}
    if module.startswith(_DCP) and name != "MetadataIndex":
        members["__hash__"] = None
    base = _Properties if name == "TensorProperties" else object if name in _DATACLASSES else Stub
    return type(name, (base,), members)


def _check_pairing(module: str, name: str) -> None:
    """A flipped reference gives a class some other string of the index for its module or name."""
    known = [each.rpartition(".") for each in _KNOWN]
    homes = {home.partition(".")[0] for home, _, each in known if each == name}
    misplaced = homes and (module.partition(".")[0] not in homes or module == "torch")
    if misplaced or (module.startswith(_DCP) and not re.fullmatch(r"_?[A-Z]\w+", name)):
        raise ValueError(f"it names {module}.{name}")
