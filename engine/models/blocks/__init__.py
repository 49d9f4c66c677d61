"""The parts that layers are made of. Each file has all that concerns one kind."""
