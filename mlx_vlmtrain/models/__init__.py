"""Published models' files, shared layers, and one folder for each model family."""
