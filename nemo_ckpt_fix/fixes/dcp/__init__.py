"""Adapters for torch.distributed.checkpoint, and for the async saves that are built on it."""

# First, so that the patches which this import sets off find none of our modules half imported.
import torch.distributed.checkpoint  # noqa: F401
