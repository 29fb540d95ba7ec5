"""Keeps our threads in order with the work that the caller has queued on its GPUs."""

import ctypes

import torch

from .. import progress, threads

_CAPTURE_MODE_RELAXED = 2


def wait_for_all() -> None:
    """Wait for every stream of every GPU that this process uses.

    Where a tensor lies does not say what is producing it: one in host memory may be the target of
    a copy that is still queued. That may be behind a collective which never ends.
    """
    if not torch.cuda.is_initialized():
        return
    try:
        threads.within(progress.timeout(), _synchronize)
    except TimeoutError as error:
        raise TimeoutError(f"the GPU has not finished its queued work: {error}") from None


def _synchronize() -> None:
    # Waiting for a GPU that has no context would make one. torch has no public way to ask.
    has_context = getattr(torch._C, "_cuda_hasPrimaryContext", torch.cuda.memory_reserved)
    for gpu in filter(has_context, range(torch.cuda.device_count())):
        torch.cuda.synchronize(gpu)


def current() -> int | None:
    """Return the caller's GPU, for a thread of ours that would otherwise make a context on 0."""
    return torch.cuda.current_device() if torch.cuda.is_initialized() else None


def ignore_graph_captures() -> None:
    """Keep this thread's CUDA calls from failing a graph capture on another thread."""
    if torch.cuda.is_initialized() and torch.version.cuda:
        mode = ctypes.c_int(_CAPTURE_MODE_RELAXED)
        ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
