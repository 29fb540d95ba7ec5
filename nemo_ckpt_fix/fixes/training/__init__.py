"""Adapters to the frameworks that train: how each resumes, and keeps its run directory."""
