"""A matmul is fused with a collective only where CANN reports HCCS between the ranks' devices."""

import os

import pytest
import torch

from tests.distributed.forked_ranks import run_ranks
from tests.npu.serving import needs_fake_cann
from vllm_plugin.devices.npu.install import VISIBLE_DEVICES
from vllm_plugin.devices.npu.topology import has_hccs_link, is_hccs_mesh

pytestmark = needs_fake_cann
HCCS, PCIE_SWITCH, HCCS_SWITCH = 0x1, 0x2, 0x40


@pytest.mark.parametrize(
    ("links", "expected"),
    [(HCCS, True), (HCCS | PCIE_SWITCH, True), (PCIE_SWITCH, False), (HCCS_SWITCH, False)],
)
def test_only_a_direct_hccs_link_counts(monkeypatch, links, expected):
    monkeypatch.setenv("FAKE_CANN_LINKS", str(links))
    assert has_hccs_link(0, 1) == expected


def test_a_failed_query_is_no_link():
    assert not has_hccs_link(0, 7)


@pytest.mark.parametrize(
    ("links", "visible_devices", "expected"),
    [(HCCS, "0,1", True), (PCIE_SWITCH, "0,1", False), (HCCS, "2,3", False)],
    ids=["HCCS", "PCIe", "other visible devices"],
)
def test_all_ranks_follow_a_rank_that_finds_no_mesh(tmp_path, links, visible_devices, expected):
    def run_rank(rank):
        os.environ["FAKE_CANN_LINKS"] = str(links if rank else HCCS)
        os.environ[VISIBLE_DEVICES] = visible_devices if rank else "0,1"
        return is_hccs_mesh(torch.device("npu", rank))

    assert run_ranks(run_rank, tmp_path, tp_size=2) == [str(expected)] * 2
