"""The HTTP plumbing that every route shares: connections, limits, API keys, errors and JSON."""
