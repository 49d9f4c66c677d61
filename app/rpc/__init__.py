"""The gRPC services: the vLLM worker protocol, and sessions."""
