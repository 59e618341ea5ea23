"""The sampler's Triton kernels. `sample.py` launches them, and docs/sampler.md explains them."""
