"""Makes the ranks decide together, without the GPU where that is possible. It knows no file."""

# First, so that the patches which this import sets off find none of our modules half imported.
import torch.distributed.checkpoint  # noqa: F401
