"""The step loop, and the interfaces that drive it."""
