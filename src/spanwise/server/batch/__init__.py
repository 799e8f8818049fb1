"""Runs batch files through the server's routes."""
