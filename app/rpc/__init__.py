"""The gRPC front doors: the vLLM worker protocol, and sessions."""
