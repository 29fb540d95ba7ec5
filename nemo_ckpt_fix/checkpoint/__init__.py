"""Runs a save, a load or a resume among all ranks, in any format. It knows no Megatron."""

# First, so that the patches which this import sets off find none of our modules half imported.
import torch.distributed.checkpoint  # noqa: F401
