"""Query how the NPUs of a tensor-parallel group are connected, which their name does not show."""

import ctypes
import itertools
import os
import socket

import torch

from vllm_plugin.devices.npu.install import VISIBLE_DEVICES
from vllm_plugin.log import logger
from vllm_plugin.ranks import gather_tp_ranks

# `ACL_RT_DEVS_TOPOLOGY_HCCS`, one bit of the mask that `aclrtGetDevicesTopo` returns.
HCCS_LINK = 0x1


def has_hccs_link(index: int, other_index: int) -> bool:
    """Return whether CANN reports a direct HCCS link between two visible NPUs."""
    links = ctypes.c_uint64()
    # torch_npu has loaded this library, but has no binding for the function.
    get_links = getattr(ctypes.CDLL("libascendcl.so"), "aclrtGetDevicesTopo", None)
    if get_links is None or get_links(index, other_index, ctypes.byref(links)) != 0:
        return False
    return bool(links.value & HCCS_LINK)


def is_hccs_mesh(device: torch.device) -> bool:
    """Return whether HCCS links every pair of the tensor-parallel ranks' devices.

    The operators that fuse a matmul with a collective need that. All ranks must call this together.
    """
    # Device indices are comparable only within one host and one list of visible devices.
    scope = socket.gethostname(), os.environ.get(VISIBLE_DEVICES)
    scopes, indices = zip(*gather_tp_ranks((scope, device.index)), strict=True)
    pairs = itertools.combinations(indices, 2)
    is_mesh = len(set(scopes)) == 1 and all(itertools.starmap(has_hccs_link, pairs))
    if not (is_mesh := all(gather_tp_ranks(is_mesh))):
        logger.info("No matmul is fused with a collective: NPUs %s are not an HCCS mesh.", indices)
    return is_mesh
