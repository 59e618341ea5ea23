"""`python -m tests.npu.fake_cann`, under the name that the fault reproductions use."""

import runpy

runpy.run_module("tests.npu.fake_cann", run_name="__main__")
