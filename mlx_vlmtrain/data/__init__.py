"""From rows on disk to batches. Knows no model family: it is handed an Imaging."""
