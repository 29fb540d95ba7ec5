"""Ranks deciding together: host transport, lock-step, retry, GPU headroom. Knows no file."""

# First, so that the patches which this import sets off find none of our modules half imported.
import torch.distributed.checkpoint  # noqa: F401
