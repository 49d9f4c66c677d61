"""What every HTTP route shares: the middleware, JSON bodies and event streams."""
