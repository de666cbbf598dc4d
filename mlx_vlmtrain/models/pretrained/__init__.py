"""A published model's files: where they are, what they say, and their weights."""
