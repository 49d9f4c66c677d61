"""Every operation in plain torch, on any device: the fallback, and the oracle for the others."""
