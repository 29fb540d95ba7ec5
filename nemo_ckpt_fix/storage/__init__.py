"""Stages, the commit and durable files. Imports no torch."""
