"""Run a command in an environment where `import torch` loads torch_npu on the fake CANN."""

import os
import sys

from tests.npu.fake_cann import build

if len(sys.argv) < 2:
    sys.exit("usage: python -m tests.npu.fake_cann COMMAND...")
build.prepare_installation()
os.execvpe(sys.argv[1], sys.argv[1:], build.get_environment())
