"""Judges a run's steps, chooses one and decides which to keep. It imports no torch."""
