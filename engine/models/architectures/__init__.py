"""One file for each family of models, from its configuration to its blocks and GGUF names."""
