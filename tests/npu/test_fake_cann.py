"""The fake CANN reproduces a device's errors, synchronisations and graph semantics."""

import contextlib
import importlib.util
import subprocess
import sys

import pytest
import torch

from tests.npu.fake_cann import instruments

pytestmark = pytest.mark.skipif(not instruments.is_active(), reason="tests the fake CANN itself")

MIB = 1 << 20


def create_npu_tensor(*values, dtype=torch.float32):
    """Return a tensor of `values` on the current NPU."""
    return torch.tensor(values, dtype=dtype, device="npu")


@contextlib.contextmanager
def capture_graph(pool=None):
    """Yield a graph that captures the block."""
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph, pool):
        yield graph


def test_gpu_only_modules_are_missing():
    assert importlib.util.find_spec("triton") is None
    vllm = importlib.util.find_spec("vllm").submodule_search_locations
    found = (f.find_spec("vllm._C_stable_libtorch", vllm) for f in sys.meta_path)
    assert not any(found)


def test_memory_is_counted_poisoned_and_limited():
    torch.npu.set_device(0)
    torch.npu.empty_cache()
    free, total = torch.npu.mem_get_info()
    uninitialized = torch.empty(32 * MIB, dtype=torch.uint8, device="npu")
    assert total == 4096 * MIB
    assert 32 * MIB <= free - torch.npu.mem_get_info()[0] <= 34 * MIB
    for dtype in torch.float32, torch.float16, torch.bfloat16:
        assert uninitialized[:64].view(dtype).isnan().all()
    with instruments.limit_resources(memory=64 * MIB), pytest.raises(torch.OutOfMemoryError):
        torch.empty(40 * MIB, dtype=torch.uint8, device="npu")


OPS = {
    "number": lambda x, i: 1 - i * 0.5,
    "cast": lambda x, i: x.T.bfloat16().contiguous(),
    "linear": lambda x, i: torch.nn.functional.linear(x.half(), x.half()),
    "index": lambda x, i: x[:, i],
    "in place": lambda x, i: x.index_add_(0, i, x[:3] * 2),
    "out": lambda x, i: torch.add(x, x, out=x.new_empty(0)),
    "two results": lambda x, i: x.topk(2).indices,
    "factory": lambda x, i: torch.arange(5, device=x.device),
    "one_hot": lambda x, i: torch.nn.functional.one_hot(i, 4),
}


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_ops_match_the_cpu_eagerly_and_replayed(op, mode):
    x, i = torch.arange(32.0).view(4, 8), torch.tensor([2, 0, 1])
    expected = op(x.clone(), i)
    with mode():
        torch.testing.assert_close(op(x.to("npu:1"), i.to("npu:1")).cpu(), expected)
        x, i = x.npu(), i.npu()
        with capture_graph() as graph:
            result = op(x, i)
        graph.replay()
        torch.testing.assert_close(result.cpu(), expected)


def test_mixed_devices_float64_and_unmodelled_ops_raise():
    x = create_npu_tensor(1, 2)
    for other in torch.ones(2), x.to("npu:1"):
        with pytest.raises(RuntimeError, match="same device"):
            x + other
    with pytest.raises(RuntimeError, match="float64"):
        torch.empty(2, dtype=torch.float64, device="npu").exp()
    with pytest.raises(RuntimeError, match="no reference"):
        torch.ops.npu.npu_fast_gelu(x)


@pytest.mark.parametrize("fill", ["uniform_", "normal_", "random_", "exponential_"])
def test_random_numbers_follow_the_generator(fill):
    def draw_twice(seed):
        generator = torch.Generator("npu").manual_seed(seed)
        draw = getattr(torch.empty(8, device="npu"), fill)
        return [draw(generator=generator).tolist() for _ in range(2)]

    first, second = draw_twice(1)
    assert first != second
    assert draw_twice(1) == [first, second] != draw_twice(2)


def test_each_replay_draws_new_random_numbers():
    with capture_graph() as graph:
        noise = torch.rand(8, device="npu")
    graph.replay()
    first = noise.tolist()
    graph.replay()
    assert noise.tolist() != first


def test_dynamo_traces_and_runs_device_code():
    def compute(x):
        return torch.ops.npu.npu_rms_norm(x.softmax(-1) @ x.T + 1, x[0], 1e-6)[0]

    x = torch.randn(4, 4, device="npu")
    assert torch.equal(torch.compile(compute, backend="eager", fullgraph=True)(x), compute(x))


SYNCS = {
    ".item()": lambda x: x[0].item(),
    "blocking copy": lambda x: x[torch.tensor([0])],
    "async copy with unpinned host memory": lambda x: x.copy_(torch.ones(2), non_blocking=True),
    "aten::nonzero": lambda x: x.nonzero(),
    "boolean-mask indexing": lambda x: x[x > 1],
    "repeat_interleave without output_size": lambda x: x.repeat_interleave(x.long()),
    "stream synchronize": lambda x: torch.npu.current_stream().synchronize(),
    "device synchronize": lambda x: torch.npu.synchronize(),
}


@pytest.mark.parametrize("cause", SYNCS)
def test_synchronisations_are_recorded_and_cannot_be_captured(cause):
    x = create_npu_tensor(1, 2)
    with instruments.capture_activity() as activity:
        SYNCS[cause](x)
    assert activity.syncs == [cause]
    with capture_graph(), pytest.raises(RuntimeError, match=r"graph capture|synchronize failed"):
        SYNCS[cause](x)


def test_a_cpu_fallback_synchronises_and_applies_once():
    x, index = create_npu_tensor(2, 3), create_npu_tensor(0, 1, dtype=torch.int64)
    with instruments.capture_activity() as activity:
        x.scatter_reduce_(0, index, x + 0, "prod")
    assert activity.syncs
    assert x.tolist() == [4, 9]


def test_a_replay_uses_captured_addresses_and_host_values():
    x, host, factor = create_npu_tensor(0, 0), torch.ones(2).pin_memory(), torch.tensor(2.0)
    with instruments.capture_activity() as activity, capture_graph() as graph:
        x.copy_(host, non_blocking=True)
        x.view(2, 1).mul_(factor)
    assert not activity.launches
    assert x.tolist() == [0, 0]
    host.fill_(3)
    factor.fill_(100)
    with instruments.capture_activity() as activity:
        graph.replay()
    assert (activity.launches, activity.host_calls, activity.syncs) == (
        ["aten::mul_.Tensor"],
        ["graph replay"],
        [],
    )
    assert x.tolist() == [6, 6]


def test_a_graph_keeps_no_tensor_alive():
    x = torch.zeros(8 * MIB, device="npu")
    with capture_graph() as graph:
        x.add_(1)
    del x
    torch.npu.empty_cache()
    with pytest.raises(RuntimeError, match="returned to the driver"):
        graph.replay()


def test_an_error_in_a_replay_reaches_the_host():
    x, index = create_npu_tensor(1, 2), create_npu_tensor(5, dtype=torch.int64)
    with capture_graph() as graph:
        x[index]
    for next_call in torch.npu.synchronize, x.cpu, x.neg:
        graph.replay()
        with pytest.raises(RuntimeError, match="out of bounds"):
            next_call()


class CapturedAttention:
    """A graph of uniform attention over values 0, 1, 2..., whose result gives the key count."""

    def __init__(self):
        options = {"dtype": torch.bfloat16, "device": "npu"}
        values = torch.arange(128, **options).view(1, 128, 1).repeat(1, 1, 128)
        self.inputs = torch.zeros(1, 1, 128, **options), torch.zeros_like(values), values
        self.options = {
            "block_table": create_npu_tensor([0], dtype=torch.int32),
            "block_size": 128,
            "input_layout": "TND",
            "num_heads": 1,
            "num_key_value_heads": 1,
            "actual_seq_lengths": [1],
        }
        self.workspace = torch.ops.npu._npu_fused_infer_attention_score_get_max_workspace(
            *self.inputs, **self.options, actual_seq_lengths_kv=[1]
        )
        self.out = [torch.empty(1, 1, 128, **options), torch.empty(1, **options)]
        self.event, self.update_stream = torch.npu.ExternalEvent(), torch.npu.Stream()
        with capture_graph() as self.graph:
            stream = torch.npu.current_stream()
            self.event.wait(stream)
            self.event.reset(stream)
            torch.npu.graph_task_group_begin(stream)
            self.launch(3)
            self.group = torch.npu.graph_task_group_end(stream)

    def launch(self, length):
        """Launch attention over `length` keys."""
        torch.ops.npu.npu_fused_infer_attention_score.out(
            *self.inputs,
            **self.options,
            actual_seq_lengths_kv=[length],
            workspace=self.workspace,
            out=self.out,
        )

    def update(self, length):
        """Update the captured task to `length` keys, and record the event that gates a replay."""
        with torch.npu.stream(self.update_stream):
            torch.npu.graph_task_update_begin(self.update_stream, self.group)
            self.launch(length)
            torch.npu.graph_task_update_end(self.update_stream)
        self.event.record(self.update_stream)

    def get_attended_length(self):
        """Return the number of keys of the last replay, as a device tensor."""
        return 2 * self.out[0][0, 0, 0] + 1


def test_a_replay_waits_for_its_update():
    attention = CapturedAttention()
    assert attention.workspace.nbytes >= MIB
    lengths = []
    for length in 5, 9:
        attention.update_stream.wait_stream(torch.npu.current_stream())
        attention.graph.replay()
        lengths.append(attention.get_attended_length())
        attention.update(length)
    assert [length.item() for length in lengths] == [5, 9]
    assert (attention.workspace.view(torch.uint8) == 0xFF).all()


def test_a_replay_without_an_update_hangs_or_is_stale():
    attention = CapturedAttention()
    attention.graph.replay()
    with pytest.raises(RuntimeError, match="would hang"):
        torch.npu.synchronize()
    attention.event.record(attention.update_stream)
    assert attention.get_attended_length().item() == 3


def test_an_update_must_follow_the_previous_replay_and_keep_addresses():
    attention = CapturedAttention()
    attention.update(5)
    attention.graph.replay()
    with pytest.raises(RuntimeError, match="not ordered"):
        attention.update(7)
    torch.npu.synchronize()
    attention.workspace = attention.workspace.clone()
    with pytest.raises(RuntimeError, match="same addresses"):
        attention.update(7)


FAILED_GRAPHS = []


def recover_from_failed_capture(graph, pool, at):
    """Reset the stream and release `pool`, which torch_npu omits after a failed capture."""
    import torch_npu

    torch.npu.set_stream(torch.npu.default_stream())
    if at == "begin":
        torch_npu._C._npu_endAllocateToPool(0, pool)
        # The pinned allocator keeps querying this graph's capture status.
        FAILED_GRAPHS.append(graph)
    torch_npu._C._npu_releasePool(0, pool)


@pytest.mark.parametrize("at", ["begin", "end"])
@pytest.mark.parametrize("code", [207008, 207005])
def test_capture_fails_at_the_stream_limit_until_a_graph_is_reset(code, at):
    x, pool = create_npu_tensor(0), torch.npu.graph_pool_handle()
    before = instruments.count_live_graphs()
    with instruments.limit_resources(streams=1, code=code, at=at):
        with capture_graph() as first:
            x.add_(1)
        failed_graph = torch.npu.NPUGraph()
        with (
            pytest.raises(RuntimeError, match=f"capture_{at}.*error code is {code}"),
            torch.npu.graph(failed_graph, pool),
        ):
            x.add_(1)
        recover_from_failed_capture(failed_graph, pool, at)
        assert instruments.count_live_graphs() == before + 1
        first.reset()
        with capture_graph() as second:
            x.add_(2)
    second.replay()
    assert x.item() == 2


TWO_RANKS = """
import os, sys, torch_npu, torch, torch.distributed as dist, pytest
from tests.npu.fake_cann import instruments

assert torch.npu.device_count() == 2 and not torch.npu.is_initialized()
rank = int(os.fork() == 0)
torch.npu.set_device(rank)
dist.init_process_group("hccl", init_method="file://" + sys.argv[1], rank=rank, world_size=2)
group = dist.new_group([0, 1])

x = torch.full((2,), rank + 1.0, device="npu")
gathered = x.new_empty(4)
dist.all_gather_into_tensor(gathered, x)
assert gathered.tolist() == [1, 1, 2, 2]
dist.broadcast(x, 1, group)
assert x.tolist() == [2, 2]
dist.barrier()

name = group._get_backend(torch.device("npu")).get_hccl_comm_name(rank)
ones = torch.ones(32, 32, dtype=torch.bfloat16, device="npu")
with pytest.raises(RuntimeError, match="No HCCL communicator"):
    torch_npu.npu_mm_all_reduce_base(ones, ones, "unknown")
graph = torch.npu.NPUGraph()
with instruments.limit_resources(streams=2), torch.npu.graph(graph):
    dist.all_reduce(x, group=group)
    product = torch_npu.npu_mm_all_reduce_base(ones, ones, name)
with instruments.capture_activity() as activity:
    graph.replay()
    graph.replay()
assert activity.launches == ["hccl::all_reduce", "npu::npu_mm_all_reduce_base"] * 2
assert x.tolist() == [8, 8] and (product == 64).all()

torch.npu.set_task_queue_enable(0)  # The first error would stop it.
with pytest.raises(RuntimeError, match="Mismatched"):
    dist.all_reduce(gathered[: rank + 1])
with pytest.raises(RuntimeError, match="20700[58]"):
    with instruments.limit_resources(streams=1), torch.npu.graph(torch.npu.NPUGraph()):
        dist.all_reduce(x, group=group)
if rank == 0:
    with pytest.raises(RuntimeError, match="did not arrive"):
        dist.all_reduce(x)
dist.destroy_process_group()
assert rank or os.wait()[1] == 0
"""


def test_forked_workers_communicate(tmp_path):
    subprocess.run([sys.executable, "-c", TWO_RANKS, tmp_path / "store"], check=True, timeout=150)
