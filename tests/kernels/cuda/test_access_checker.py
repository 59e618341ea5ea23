"""The interpreter's access checks find each kind of violation."""

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.errors import InterpreterError

from tests.support.triton_interpreter import ACTIVE as INTERPRETED

pytestmark = pytest.mark.skipif(not INTERPRETED, reason="only the interpreter checks accesses")
SIZE = 8


@pytest.fixture
def copy_values(interpreted):
    """Return a function that launches a kernel which loads before `gdc_wait` and stores after."""

    def copy_kernel(source, target, offset, wait: tl.constexpr, USE_PDL: tl.constexpr):
        values = tl.load(source + offset + tl.arange(0, SIZE))
        wait()
        tl.store(target + tl.arange(0, SIZE), values)

    def launch_kernel(source, target, offset=0):
        kernel = triton.jit(copy_kernel)
        kernel.rewrite().__module__ = "vllm_plugin.example"  # Other kernels do not use PDL.
        kernel[(1,)](source, target, offset, interpreted.wait, True)

    return launch_kernel


def test_adjacent_tensors_are_accepted(copy_values):
    source, target = torch.arange(2.0 * SIZE).chunk(2)
    copy_values(source, target)
    assert target.equal(source)


@pytest.mark.parametrize("offset", [-1, 1])
def test_one_element_out_of_bounds_is_found(copy_values, offset):
    with pytest.raises(InterpreterError, match="outside"):
        copy_values(torch.zeros(SIZE + 2)[1:-1], torch.zeros(SIZE), offset)


@pytest.mark.parametrize("step", [1, -1])
def test_an_early_read_of_one_written_element_is_found(copy_values, step):
    values = torch.zeros(2 * SIZE - 1)
    with pytest.raises(AssertionError, match="read before gdc_wait"):
        copy_values(*[values[:SIZE], values[-SIZE:]][::step])
