"""Executes steps, in this process or across tensor-parallel workers."""
