"""The project's GPU benchmark, which `make bench-gpu` runs. It is not installed."""
