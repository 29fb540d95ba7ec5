"""Which errors are worth another attempt."""

import errno
import functools
import operator
import pickle

import pytest
import torch
from torch.distributed.checkpoint import CheckpointException

from nemo_ckpt_fix.distributed.failures import FailureReport, is_transient
from rig.faults import os_error

# As torch 2.3 to 2.13 print them, for CUDA and for ROCm.
ADVICE = """
CUDA kernel errors might be asynchronously reported at some other API call, so the stacktrace below\
 might be incorrect.
For debugging consider passing CUDA_LAUNCH_BLOCKING=1
Compile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.
"""
NCCL = """NCCL error in: /pytorch/torch/csrc/distributed/c10d/NCCLUtils.cpp:94, unhandled cuda\
 error (run with NCCL_DEBUG=INFO for details), NCCL version 2.28.9
ncclUnhandledCudaError: Call to CUDA function failed.
Last error:
"""
UNLUCKY = "/scratch/ecc/watchdog caught it/illegal memory access/__0_0.distcp"

TRANSIENT = [
    RuntimeError(f"CUDA error: out of memory{ADVICE}"),
    RuntimeError(f"HIP error: out of memory{ADVICE.replace('CUDA', 'HIP')}"),
    RuntimeError("HIP out of memory. Tried to allocate 20.00 MiB. GPU 0 has a total capacity of"),
    RuntimeError("/te/common/util/cuda_runtime.cpp:41 in function f: CUDA Error: out of memory"),
    torch.distributed.DistBackendError(f"{NCCL}Cuda failure 2 'out of memory'"),
    torch.distributed.DistBackendError(f"{NCCL}HIP failure: 'out of memory'"),
    OSError(errno.EIO, "Input/output error", UNLUCKY),
    os_error("EFAULT"),
    os_error("EOVERFLOW"),
    RuntimeError("Last error:\nFailed to CUDA calloc async 608 bytes"),
    RuntimeError("Failed to CUDA malloc 2097152 bytes"),
    RuntimeError("Failed to CUDA host alloc 4 bytes"),
    RuntimeError("Cuda failure 'out of memory'"),
    RuntimeError("Cuda failure 2 'out of memory'"),
    RuntimeError("CUDA error: out of memory"),
    RuntimeError("NCCL Error 1: unhandled cuda error (run with NCCL_DEBUG=INFO for details)"),
    torch.cuda.OutOfMemoryError("Tried to allocate 2.00 MiB"),
    os_error("EIO"),
    os_error("ESTALE"),
]
LASTING = [
    RuntimeError(f"CUDA error: device-side assert triggered{ADVICE}"),
    RuntimeError(f"HIP error: an illegal memory access was encountered{ADVICE}"),
    torch.distributed.DistBackendError(f"{NCCL}Cuda failure 719 'unspecified launch failure'"),
    OSError(errno.ENOSPC, "No space left on device", "/runs/CUDA out of memory"),
    RuntimeError("File /runs/CUDA out of memory/common.pt cannot be opened."),
    RuntimeError("cannot open '/runs/after unhandled cuda error'"),
    KeyError("CUDA out of memory"),
    RuntimeError("unhandled cuda error: Cuda failure 'an illegal memory access was encountered'"),
    RuntimeError("unhandled cuda error: device-side assert triggered"),
    RuntimeError("unhandled cuda error: uncorrectable ECC error encountered"),
    RuntimeError("Watchdog caught collective operation timeout"),
    ValueError("bad sharding"),
    os_error("ENOSPC"),
    os_error("EACCES"),
]


@pytest.mark.parametrize("error", TRANSIENT + LASTING, ids=lambda error: str(error)[-30:])
def test_an_error_is_known_however_it_is_wrapped(error):
    caused = RuntimeError("while saving")
    caused.__cause__ = error
    relayed = CheckpointException("write", {3: (error, None)})
    for form in (error, caused, relayed):
        assert FailureReport.of(form, 0, 0).transient == (error in TRANSIENT)
    assert FailureReport.of(relayed, 0, 0).failures[0].rank == 3


def test_an_error_that_torch_did_not_relay_is_this_ranks_own():
    with pytest.raises(FileNotFoundError) as raised:
        raise os_error("ENOENT")
    alone = CheckpointException("read", {0: (raised.value, None)})
    relayed = pickle.loads(pickle.dumps(alone))
    assert [FailureReport.of(error, 5, 0).failures[0].rank for error in (alone, relayed)] == [5, 0]


def test_a_save_made_while_handling_an_allocation_error_is_judged_by_its_own():
    error = ValueError("bad sharding")
    error.__context__ = TRANSIENT[0]
    assert not is_transient(error)


def test_one_lasting_error_among_thousands_prevents_a_retry_and_details_stay_few():
    errors = [TRANSIENT[0]] * 2000 + [LASTING[0]]
    reports = (FailureReport.of(error, rank, 0) for rank, error in enumerate(errors))
    merged = functools.reduce(operator.or_, reports)
    assert not merged.transient
    assert len(merged.failures) == 4
    assert "rank 2000: " in str(merged)
