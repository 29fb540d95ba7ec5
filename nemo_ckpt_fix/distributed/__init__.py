"""Ranks deciding together: host transport, lock-step, retry, GPU headroom. Knows no file."""
