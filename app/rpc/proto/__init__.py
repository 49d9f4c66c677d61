"""Our own protocol, and the stubs that `make stubs` generates from it."""
