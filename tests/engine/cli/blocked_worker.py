"""A worker that never finishes starting, which simulates a long compilation."""

import os
import time
from pathlib import Path

from vllm_plugin.compiler.cache.scratch import get_scratch_directory


class BlockedWorker:
    """Creates a scratch directory and the file `BLOCKED_MARKER`, and then blocks."""

    def __init__(self, **options):
        get_scratch_directory()
        Path(os.environ["BLOCKED_MARKER"]).touch()
        time.sleep(3600)
