"""The device-independent parts of the plugin's vLLM worker."""
