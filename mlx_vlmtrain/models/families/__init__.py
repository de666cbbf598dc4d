"""Each folder or module here, but for the registry, is one model family, and declares it as `FAMILY`."""
