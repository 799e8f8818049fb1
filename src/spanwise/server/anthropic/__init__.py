"""Anthropic's Messages API, which is translated to chat completions."""
