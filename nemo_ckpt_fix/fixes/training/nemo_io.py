"""Keeps NeMo 2.0 from skipping a save over a checkpoint, and from deleting one after an error.

Both guard against a directory that is half written, which the commit never leaves.
"""

import threading
from typing import Any

from ... import settings
from ...patching import gates
from ...patching.patch import Patch, wraps
from ...patching.wrappers import Call
from ...undo import overriding

CHECKPOINT_IO = Patch()


@wraps("MegatronCheckpointIO.save_checkpoint", CHECKPOINT_IO, optional=True)
def save_checkpoint(call: Call) -> object:
    from megatron.core import dist_checkpointing

    if "rmtree" not in gates.words(call.function):
        return call.run()
    caller, errors = threading.current_thread(), list[BaseException]()
    save, is_complete = dist_checkpointing.save, dist_checkpointing.check_is_distributed_checkpoint

    def is_to_skip(path: object) -> Any:
        is_replaced = threading.current_thread() is caller and settings.current().overwrite
        return not is_replaced and is_complete(path)

    def save_and_hold_error(*args: object, **kwargs: object) -> Any:
        try:
            return save(*args, **kwargs)
        except BaseException as error:
            if threading.current_thread() is not caller:
                raise
            errors.append(error)

    with overriding(
        dist_checkpointing, save=save_and_hold_error, check_is_distributed_checkpoint=is_to_skip
    ):
        result = call.run()
    if errors:
        raise errors.pop()
    return result
