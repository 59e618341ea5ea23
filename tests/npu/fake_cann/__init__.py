"""A fake CANN, so that the real torch_npu runs on a machine without an Ascend device.

Run a command on it with `python -m tests.npu.fake_cann pytest tests/npu`.

All of torch_npu is real, including its allocators, argument checks and result shapes. The C
libraries under it (`cann/`, `driver`, `streams`, `graphs`, `hccl`) and the kernels' arithmetic
(`aten_ops`, `npu_ops`, `reference`) are fake. Timings on it say nothing about a device.

`FAKE_CANN_SOC` sets the device name, `FAKE_CANN_MEMORY` each device's memory in bytes, and
`FAKE_CANN_LINKS` the mask of links between devices: 1 for HCCS, 2 for a PCIe switch.
"""
