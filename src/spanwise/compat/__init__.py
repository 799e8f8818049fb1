"""The import paths of vLLM's that have no module of their own here. `paths` lists them, and `importer` serves them."""
