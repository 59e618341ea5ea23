"""The matmul tilings of any shape fit the GPU."""

from hypothesis import given
from hypothesis import strategies as st

from tests.support.fake_gpu import GPU_PROPERTIES
from vllm_plugin.devices.cuda.kernels import tilings
from vllm_plugin.devices.cuda.kernels.launch import NUM_COUNTERS, DeviceProperties

devices = st.sampled_from(
    [DeviceProperties(key, sms, kib * 1024) for key, (sms, kib) in GPU_PROPERTIES.items()]
)
widths, itemsizes = st.integers(1, 32768), st.sampled_from([1, 2])


@given(width=widths, itemsize=itemsizes)
def test_one_token_tiles_take_at_most_half_of_the_registers(width, itemsize):
    tiling = tilings.get_one_token_tiling(width, itemsize)
    assert tiling.block_k >= width
    assert tiling.weight_rows * tiling.block_k * itemsize <= tiling.num_warps * 32 * 512


@given(
    shape=st.builds(
        tilings.MatmulShape,
        st.sampled_from(tilings.TOKEN_ENDPOINTS[1:]),
        st.integers(1, 300_000),
        widths,
        itemsizes,
        st.booleans(),
    ),
    device=devices,
)
def test_tensor_core_tilings_fit_shared_memory_and_the_counters(shape, device):
    for tiling in tilings.get_default_tiling(shape, device), *tilings.list_tilings(shape, device):
        assert tilings.get_shared_bytes(tiling, shape.itemsize) <= device.shared_bytes
        if tiling.num_splits > 1:
            assert tilings.count_tiles(shape.max_tokens, shape, tiling) <= NUM_COUNTERS
            # A split sees only a part of each row, and a norm needs all of it.
            assert not (shape.has_norm and tiling.fuses_norm)
