"""Predicts the memory that a pass needs, from shapes alone, and splits the work to fit."""
