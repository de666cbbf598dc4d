"""Tiny checkpoints, rows and reference implementations. Nothing here imports the product."""
