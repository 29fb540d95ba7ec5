"""Adapters for dist_checkpointing in megatron-core."""
