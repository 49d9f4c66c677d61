"""How the frontend reaches the core: in this process, or in a child."""
