"""Runs: the frameworks' layouts, judging a step, choosing one, and retention. Imports no torch."""
