"""The writer and the reader, in the terms of torch.distributed.checkpoint. Knows no Megatron."""

# First, so that the patches which this import sets off find none of our modules half imported.
import torch.distributed.checkpoint  # noqa: F401
