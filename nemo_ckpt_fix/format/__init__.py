"""Builds, parses and checks what a checkpoint holds: records, index and seal.

It imports no torch.
"""
