"""The HTTP dialects. Each translates its JSON to a `Query`, and the results back to its JSON."""
