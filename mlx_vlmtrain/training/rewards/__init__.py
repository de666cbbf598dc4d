"""Scores sampled answers. composite.py weighs a run's rewards: built-in ones, users' functions and a model."""
