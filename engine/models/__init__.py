"""Each architecture once, written against the operations of a backend."""
