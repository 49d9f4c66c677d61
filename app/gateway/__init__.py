"""What every protocol shares: keys, quotas, limits, and the one way to submit a request."""
