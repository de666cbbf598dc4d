"""Boxes: as the data gives them, and as a model writes them."""
