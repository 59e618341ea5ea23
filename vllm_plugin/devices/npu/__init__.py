"""The Ascend NPU platform, built on torch_npu."""
