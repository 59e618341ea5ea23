"""Generated arguments of `latent_rope_kv_write`, and their comparison for any device's kernel."""

import torch
from hypothesis import strategies as st

from tests.support.graphs import assert_tensors_close, clone_tensors
from vllm_plugin.ops import fused
from vllm_plugin.ops.latent_attention import LatentCache, LatentInputs, split_latent_cache

DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])
# The token count, head count, unrotated head size, latent size and rotary size.
WRITE_SHAPES = st.tuples(
    st.integers(1, 6),
    st.sampled_from([1, 3, 16]),
    st.sampled_from([0, 6, 128]),
    st.sampled_from([7, 40, 512]),
    st.sampled_from([2, 22, 64]),
)


def create_write_arguments(shape, dtype, device="cpu"):
    """Return inputs that are slices of one projection, a random cache, and slots with padding."""
    num_tokens, num_heads, key_size, latent_dim, rotary_dim = shape
    torch.manual_seed(0)
    sizes = [num_heads * (key_size + rotary_dim), latent_dim, rotary_dim]
    query, latent, key = torch.randn(num_tokens, sum(sizes)).to(device, dtype).split(sizes, -1)
    weight, table = torch.randn(latent_dim), torch.randn(20, rotary_dim)
    inputs = LatentInputs(
        query.unflatten(1, (num_heads, -1)),
        latent,
        key,
        weight.to(device, dtype),
        table.to(device, dtype),
        torch.randint(20, (num_tokens,)).to(device),
    )
    slots = torch.randperm(12)[: max(num_tokens - 1, 1)]  # The last token has no entry.
    slots[1::3] = -1
    return inputs, torch.randn(3, 4, latent_dim + rotary_dim).to(device, dtype), slots.to(device)


def assert_write_matches_reference(kernel, shape, dtype, has_cache, device="cpu"):
    """Assert that `kernel` returns and stores what the reference does, and keeps its inputs."""
    inputs, initial_cache, slots = create_write_arguments(shape, dtype, device)
    results = []
    for function in kernel, fused.LATENT_ROPE_KV_WRITE.reference:
        cache, arguments = initial_cache.clone(), LatentInputs(*clone_tensors(tuple(inputs)))
        target = LatentCache(*split_latent_cache(cache, shape[3]), slots)
        outputs = function(arguments, 1e-5, target if has_cache else LatentCache())
        results.append([*outputs, cache, *arguments[:3]])
    assert_tensors_close(*results)
    assert results[0][3].equal(initial_cache) != has_cache
