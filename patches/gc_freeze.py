"""Disable `gc.freeze` and `gc.unfreeze` during start-up, so that imported objects stay frozen.

Why: the heap is frozen before the model loads, and again when the engine is ready. In between,
vLLM unfreezes it after each capture, and its next collections traverse millions of objects.
Delete when: vLLM restores the frozen generation after a capture.
"""

import gc
from contextlib import AbstractContextManager
from unittest.mock import patch


def keep_imports_frozen() -> AbstractContextManager[object]:
    """Keep the frozen objects frozen in the block. Those allocated since are still collected."""
    return patch.multiple(gc, freeze=lambda: None, unfreeze=lambda: None)
