"""Using a model: generation and scoring."""
