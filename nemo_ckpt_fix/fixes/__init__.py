"""Adapts the package to each upstream. Only this code knows Apex, Megatron or a framework."""
