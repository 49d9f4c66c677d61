"""The gateway: protocols in, engine calls out."""
