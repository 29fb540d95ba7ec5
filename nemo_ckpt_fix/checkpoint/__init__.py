"""The save transaction and the load, among all ranks. Knows neither Megatron nor its writers."""

# First, so that the patches which this import sets off find none of our modules half imported.
import torch.distributed.checkpoint  # noqa: F401
