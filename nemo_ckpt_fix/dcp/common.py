"""What torch's writers and readers have in common."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..storage import locate
from ..storage.paths import StoragePath


def is_clients(instance: object) -> bool:
    """Whether its class is one of multi-storage-client's."""
    return type(instance).__module__.startswith("multistorageclient.")


def folder_of(storage: Any) -> StoragePath:
    """Return where a writer or a reader has its files."""
    through_client = getattr(storage, "use_msc", False) or is_clients(getattr(storage, "fs", None))
    return locate(getattr(storage, "checkpoint_dir", storage.path), through_client=through_client)


def plan_and_planner(plan: Any, planner: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
    return plan, planner


@contextmanager
def overriding(instance: object, **attributes: object) -> Iterator[None]:
    """Set attributes on one object, and put back afterwards what it had."""
    before = {name: value for name, value in vars(instance).items() if name in attributes}
    vars(instance).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            vars(instance).pop(name, None)
        vars(instance).update(before)
