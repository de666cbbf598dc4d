"""This package turns conversations into checked examples, and divides them into training and validation rows."""
