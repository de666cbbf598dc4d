"""The run's folder: its record, its checkpoints, its lock, and continuing it."""
