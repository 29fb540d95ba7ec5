"""Thin adapters: the only code that knows Apex, Megatron or nvidia-resiliency-ext."""
