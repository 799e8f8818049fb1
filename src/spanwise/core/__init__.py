"""The types that every other package shares: spans, sequences, readouts, steps and errors."""
