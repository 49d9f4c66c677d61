"""Who runs next, and in which cache blocks. No tensors here."""
