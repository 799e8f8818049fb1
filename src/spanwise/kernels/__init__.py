"""The arithmetic that models are built from, behind one interface."""
