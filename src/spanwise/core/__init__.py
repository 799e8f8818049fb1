"""Spans, readouts, sequences and steps; parameters, outputs, configuration and errors."""
