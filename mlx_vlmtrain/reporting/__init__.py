"""Presents runs and scores: as text, in report.html, in notebooks, and to TensorBoard and wandb."""
