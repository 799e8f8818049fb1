"""Binds the C++ kernels in csrc/."""
