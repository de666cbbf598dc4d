"""Answers for many rows, written as they come."""
