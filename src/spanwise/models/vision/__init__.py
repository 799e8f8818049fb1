"""Vision towers, and the models that are built on them."""
