"""ModelSlim checkpoints. `config` imports no torch_npu, so that every device can name them."""
