"""JSON schemas, rewritten into what llguidance can enforce."""
