"""Tool parsers and the reasoning parser, which split a model's reply as it streams."""
