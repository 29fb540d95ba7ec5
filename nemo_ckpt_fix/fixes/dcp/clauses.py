"""Makes the errors of torch's own calls fit the `except` clauses that catch stock's, and no other.

torch hands nearly every failure to its caller as a CheckpointException, which is no Exception. A
program may rely on that: `except Exception` must not swallow a checkpoint that does not fit.
"""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException

from ... import log
from ...errors import CheckpointError, DamagedCheckpointError, combine

#: An attribute, because those reach the other ranks, and the errors that stand for this one.
_IS_UNWRAPPED = "_nemo_ckpt_fix_is_unwrapped"
_OWN_ATTRIBUTES = ("path", "file", "tensor", "problem", "_recorded")


@contextmanager
def noting_unwrapped() -> Iterator[None]:
    """Mark an error that torch's own code raises as it is, outside a CheckpointException."""
    try:
        yield
    except Exception as error:
        vars(error)[_IS_UNWRAPPED] = True
        raise


@contextmanager
def as_torch_raises() -> Iterator[None]:
    """Take from a CheckpointError the classes that stock's error would not have."""
    try:
        yield
    except CheckpointError as error:
        if vars(error).get(_IS_UNWRAPPED):
            raise
        raise _narrowed(error) from error.__cause__


def _narrowed(error: CheckpointError) -> CheckpointError:
    stock: list[BaseException | type]
    if isinstance(error, CheckpointException):
        stock = [CheckpointException(str(error), error.failures)]
    elif isinstance(error, dist.DistBackendError):  # A collective raises for a peer that is gone.
        stock = [dist.DistBackendError]
    else:
        failure = error.__cause__ or error, traceback.StackSummary()
        ranks = error.ranks or (log.rank(),)
        stock = [CheckpointException(str(error), dict.fromkeys(ranks, failure))]
    own = vars(error).keys() & {"_recorded"}
    if isinstance(error, DamagedCheckpointError):
        stock.append(DamagedCheckpointError)
        own = vars(error).keys() & _OWN_ATTRIBUTES
    narrowed = combine(str(error), error.ranks, stock, is_exception=False)
    vars(narrowed).update({name: vars(error)[name] for name in own})
    return narrowed
