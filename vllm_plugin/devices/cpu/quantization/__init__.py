"""Quantised linear layers on the CPU: checkpoint formats, weight packing and kernels."""
