"""The content of /openapi.json. It is imported when that is first asked for, and not at start-up."""
