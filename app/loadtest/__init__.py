"""`headrace bench`: a load tester for any OpenAI-compatible server."""
