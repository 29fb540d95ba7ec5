"""Moves tensors to files and back, through slabs and threads. It knows no rank."""
