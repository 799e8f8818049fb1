"""The only prompt parser: every kind of input becomes spans here."""
