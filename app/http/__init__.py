"""What every HTTP route shares: the front door, JSON bodies and event streams."""
