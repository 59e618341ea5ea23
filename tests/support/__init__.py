"""Fixtures, model builders and assertions that several test suites share."""

import gc
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]

# With the default threshold of 2000 allocations, collections take a fifth of vLLM's import time.
# It is set here to reach the programs that tests run in subprocesses, too.
gc.set_threshold(100_000)
