"""Stores a run in its folder, with its record, checkpoints and metrics, and reads stored runs. Nothing here trains."""
