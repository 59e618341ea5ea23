"""The `vllm-splice` command. It imports vLLM and torch only in subprocesses."""
