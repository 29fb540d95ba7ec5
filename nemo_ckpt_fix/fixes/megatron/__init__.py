"""Adapters for dist_checkpointing in megatron-core, and for its copy in nvidia-resiliency-ext."""
