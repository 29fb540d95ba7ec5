"""Tensors to files: buffers, snapshot and writer. Knows no rank."""
