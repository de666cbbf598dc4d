"""This package holds the layers that the families share."""
