"""Spanwise on a Ray cluster."""
