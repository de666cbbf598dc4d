"""Pictures: where their bytes are, whether they are sound, and their pixels."""
