"""Reads a model's answer as reasoning, content and tool calls, while it arrives."""
