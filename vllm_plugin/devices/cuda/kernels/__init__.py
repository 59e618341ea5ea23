"""Triton kernels. Each module's `get_kernels` returns the `Kernel` entries of its own ops.

A kernel's wrapper has the name and the signature of its op's reference in `vllm_plugin.ops`.
Helpers take a whole constexpr record, because Triton 3.6 cannot pass one's string field on.
"""
