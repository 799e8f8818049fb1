"""What requests make of hidden states."""
