"""Stand in for the name `torch` in a few upstream modules. Outside an attempt they do nothing."""

import os
from types import ModuleType
from typing import Any

import torch
import wrapt

from ...checkpoint import transaction
from ...distributed.attempt import current
from ...distributed.failures import os_error_behind
from ...errors import GateError
from ...patching.patch import Patch, replaces
from ...storage.paths import name_file


def _gate(module: ModuleType) -> None:
    if getattr(module, "torch", torch).__name__ != "torch":
        raise GateError("its `torch` is not PyTorch")


HOST_FLAGS, TORCH_IN_SERIALIZATION, TORCH_IN_COMMON_STRATEGY = (
    Patch(_gate),
    Patch(_gate),
    Patch(_gate),
)


def _on_host() -> bool:
    attempt = current()
    return attempt is not None and attempt.root.on_host


class _HostCuda(wrapt.ObjectProxy):  # type: ignore[misc]
    def current_device(self) -> Any:
        return "cpu" if _on_host() else self.__wrapped__.current_device()


@replaces("torch", HOST_FLAGS, optional=True)
class HostFlags(wrapt.ObjectProxy):  # type: ignore[misc]
    """These modules put their flags on the GPU only for NCCL's sake, which a full card refuses."""

    @property
    def cuda(self) -> Any:
        return _HostCuda(self.__wrapped__.cuda)

    def tensor(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__.tensor(
            *args, **{**kwargs, "device": "cpu"} if _on_host() else kwargs
        )


@replaces("torch", TORCH_IN_COMMON_STRATEGY, optional=True)
class SaveByStream(wrapt.ObjectProxy):  # type: ignore[misc]
    """torch.save to a path says no more of a full disk than "unexpected pos"."""

    def save(self, value: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        if current() is None or not isinstance(path, str | os.PathLike):
            self.__wrapped__.save(value, path, *args, **kwargs)
            return
        try:
            with open(path, "wb") as stream:
                self.__wrapped__.save(value, stream, *args, **kwargs)
        except (RuntimeError, OSError) as error:
            raise name_file(os_error_behind(error) or error, path) from None


class _Barrier(wrapt.ObjectProxy):  # type: ignore[misc]
    def barrier(self, *args: Any, **kwargs: Any) -> Any:
        saving = transaction.current()
        if saving is None or saving.barrier is None or args or kwargs:
            return self.__wrapped__.barrier(*args, **kwargs)
        return saving.barrier()


@replaces("torch", TORCH_IN_SERIALIZATION, optional=True)
class CommitAtBarrier(SaveByStream):
    """For the module of save(), whose last act is a barrier."""

    @property
    def distributed(self) -> Any:
        return _Barrier(self.__wrapped__.distributed)
