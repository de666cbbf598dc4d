"""Predict the memory that an update needs, and split it to fit."""
