"""What every route shares: limits, API keys, errors and JSON."""
