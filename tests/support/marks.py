"""The pytest marks that several suites share."""

import pytest
import torch

cpu_only = pytest.mark.skipif(torch.cuda.is_available(), reason="needs the CPU platform")
ignore_fork_warning = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
