"""Answers many rows, and writes each result as it comes."""
