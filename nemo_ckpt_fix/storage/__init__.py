"""Checkpoint files: staging, writing, committing and verifying. Knows torch only."""
