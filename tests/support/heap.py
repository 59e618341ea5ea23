"""A pytest plugin that keeps the garbage collector from traversing the imported modules.

vLLM's imports create so many objects that a full collection takes seconds unless they are frozen.
"""

import gc
import sys

import pytest

# Fewer new modules than this do not repay a collection of the whole heap.
MIN_NEW_MODULE_COUNT = 200
_FROZEN_MODULE_COUNT = pytest.StashKey[int]()


@pytest.fixture(scope="module", autouse=True)
def _freeze_imports(pytestconfig):
    """Freeze the heap between test modules, when no engine is running that it would retain."""
    new_module_count = len(sys.modules) - pytestconfig.stash.get(_FROZEN_MODULE_COUNT, 0)
    if new_module_count >= MIN_NEW_MODULE_COUNT or not gc.get_freeze_count():
        gc.unfreeze()
        gc.collect()
        gc.freeze()
        pytestconfig.stash[_FROZEN_MODULE_COUNT] = len(sys.modules)
