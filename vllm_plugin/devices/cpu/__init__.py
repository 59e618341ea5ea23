"""The CPU platform, with its C++ kernels and recorded graphs."""
