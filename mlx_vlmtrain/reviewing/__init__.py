"""Serves the page on which pictures are labelled. `server.py` says how its parts fit together."""
