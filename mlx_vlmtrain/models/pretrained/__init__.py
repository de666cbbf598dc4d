"""This package finds a published model's files, reads its settings, and loads its weights."""
