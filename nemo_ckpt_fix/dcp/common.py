"""What torch's writers and readers have in common."""

from typing import Any

from ..storage import locate
from ..storage.paths import StoragePath


def is_clients(instance: object) -> bool:
    """Whether its class is one of multi-storage-client's."""
    return type(instance).__module__.startswith("multistorageclient.")


def folder_of(storage: Any) -> StoragePath:
    """Return where a writer or a reader has its files."""
    through_client = getattr(storage, "use_msc", False) or is_clients(getattr(storage, "fs", None))
    # Megatron's async writer keeps the path as it was given, since a Path would spoil a URL.
    is_async_writer = hasattr(storage, "prepare_write_data")
    path = getattr(storage, "checkpoint_dir", storage.path) if is_async_writer else storage.path
    return locate(path, through_client=through_client)


def plan_and_planner(plan: Any, planner: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
    return plan, planner
