"""The grammars that make a model call tools, or keep its replies well-formed."""
