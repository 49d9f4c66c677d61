"""The caller's side: checks and tokenizes requests, and hands back their outputs."""
