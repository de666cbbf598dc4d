"""Scores a model's answers on held-out rows, compares two runs, and finds mislabelled rows."""
