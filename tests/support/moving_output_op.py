"""An op whose result has a different address on every call."""

import torch

# Keeping these alive prevents the allocator from reusing their addresses.
_live_outputs = []


@torch.library.custom_op("splice_tests::copy_to_new_address", mutates_args=())
def copy_to_new_address(x: torch.Tensor) -> torch.Tensor:
    """Return a copy of `x` at an address that no earlier call returned."""
    _live_outputs.append(x.clone())
    return _live_outputs[-1]


copy_to_new_address.register_fake(torch.empty_like)
