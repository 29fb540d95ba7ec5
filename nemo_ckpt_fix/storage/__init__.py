"""Gives directories and buckets one interface, and commits and checks on it.

It imports no torch.
"""
