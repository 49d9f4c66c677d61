"""Which blocks of the KV cache hold what. No tensors here."""
