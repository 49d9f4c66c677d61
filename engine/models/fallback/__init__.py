"""Models that run through transformers' own modules, with their weights packed by a backend."""
