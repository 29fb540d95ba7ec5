"""nvidia-resiliency-ext's local checkpoints, whose sync save does not wait for the GPU."""

from types import ModuleType
from typing import Any

from ..checkpoint import writers
from ..patching import gates


def gate(module: ModuleType) -> None:
    manager = module.BaseCheckpointManager
    gates.need_parameters(manager.save, "is_async")
    gates.need(gates.words(manager.save), "_save_fn", manager.__name__)


def save(wrapped: Any, manager: Any, args: Any, kwargs: Any) -> Any:
    """Wait for the GPU before nvrx copies the tensors, and again before it writes the copies."""
    writers.wait_for_gpus()
    if gates.bind(wrapped, args, kwargs).arguments["is_async"]:
        return wrapped(*args, **kwargs)
    write = manager._save_fn

    def write_once_copied(*args: Any, **kwargs: Any) -> Any:
        writers.wait_for_gpus()
        return write(*args, **kwargs)

    # On the object, and for this call alone: an async save pickles the method for its worker.
    manager._save_fn = write_once_copied
    try:
        return wrapped(*args, **kwargs)
    finally:
        del manager._save_fn
