"""Answers from prompts."""
