"""The names, signatures and source that the plugin relies on outside its patches are unchanged."""

import pytest

from tests.contract import scan, sources

GRAPH_UTILS = "vllm.v1.worker.gpu.cudagraph_utils"
GRAPH_MANAGER = f"{GRAPH_UTILS}.CudaGraphManager"
WARM_UP = "vllm.v1.worker.gpu_worker.Worker._compile_or_warm_up_model"
# What our subclasses rely on: a function of vLLM, and a fragment of its source.
SUBCLASS_ASSUMPTIONS = [
    (WARM_UP, "with self._get_cudagraph_capture_context()"),
    (f"{GRAPH_MANAGER}.capture", "self._capture_descs[mode]"),
    (f"{GRAPH_MANAGER}.capture", "self._warmup_for_capture(forward_fn)"),
    (f"{GRAPH_MANAGER}.capture", "descs[: self._max_full_descs_to_capture]"),
    (f"{GRAPH_MANAGER}.dispatch", "self._candidates.get("),
    (f"{GRAPH_MANAGER}.dispatch", "self._decode_descs.get("),
    (f"{GRAPH_UTILS}.ModelCudaGraphManager.capture", "super().capture(create_forward_fn,"),
    (f"{GRAPH_UTILS}.profile_cudagraph_memory", "CUDAGraphWrapper.clear_all_graphs()"),
    (f"{GRAPH_UTILS}._extrapolate_full_graph_memory", "max(mem_samples[1],"),
]


@pytest.fixture(scope="module")
def contract():
    """Return the lines of contract.txt for the current source and the installed packages."""
    return scan.scan_contract()


@pytest.mark.parametrize(("target", "fragment"), SUBCLASS_ASSUMPTIONS)
def test_the_source_that_a_subclass_relies_on_is_unchanged(target, fragment):
    assert sources.contains_fragment(target, fragment)


def test_every_name_that_we_rely_on_is_as_recorded(contract):
    """After a change on either side, see "Upgrading vLLM" in docs/architecture.md."""
    assert contract == scan.CONTRACT_PATH.read_text().splitlines()


@pytest.mark.parametrize(
    "prefix",
    [
        "imports torch._C._cuda_getCurrentRawStream(",
        "overrides torch.utils._python_dispatch.TorchDispatchMode.__torch_dispatch__(",
        "overrides triton.runtime.cache.FileCacheManager.get_file(",
        "patches torch._dynamo.symbolic_convert.InstructionTranslatorBase._load_attr(",
        "patches torch._inductor.codecache._HEADER_DIR",
        "patches torch.cuda.graphs.CUDAGraph",
        "patches triton.runtime.jit.JITFunction.run(",
        "patches vllm.v1.engine.input_processor.InputProcessor.process_inputs(",
        "patches vllm.v1.worker.gpu.sample.min_p._min_p_kernel(",
        "uses torch._ops.OpOverload._can_decompose(",
    ],
)
def test_the_scan_finds_each_kind_of_usage(contract, prefix):
    assert any(line.startswith(prefix) for line in contract)


def test_each_override_accepts_the_arguments_of_its_base():
    checked_count = 0
    for override, base in scan.find_overrides():
        if not all(isinstance(node, sources.FUNCTION_NODES) for node in (override, base.node)):
            continue
        actual, expected = (
            [name.rstrip("=") for name in sources.list_parameters(node)[1:]]
            for node in (override, base.node)
        )
        # Only the plugin calls its constructors, and `**kwargs` accepts anything.
        if not any(name.startswith(("__", "**")) for name in (override.name, *actual)):
            assert len(actual) >= len([name for name in expected if "*" not in name]), base.name
            assert actual == expected or not override.name.startswith("_"), base.name
            checked_count += 1
    assert checked_count > 40
