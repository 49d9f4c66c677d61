"""Reads the files of models and adapters as named tensors. It knows no architecture."""
