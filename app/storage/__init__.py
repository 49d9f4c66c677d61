"""What the server keeps on disk: the data folder, and its SQLite databases."""
