"""The CUDA platform, with its Triton kernels."""
