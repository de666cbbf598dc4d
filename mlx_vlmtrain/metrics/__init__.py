"""Measures how near an answer is to the truth, for evaluation and for the built-in rewards."""
