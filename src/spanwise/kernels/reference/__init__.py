"""Every kernel in plain PyTorch."""
