"""`vllm-splice bench`: compare the plugin with baselines in speed and output."""
