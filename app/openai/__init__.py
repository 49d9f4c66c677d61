"""OpenAI's protocol: schemas, and one module for each route."""
