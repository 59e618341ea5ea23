"""The processes of the GPU benchmark, on a tiny model and the current device."""

import pytest
from vllm.platforms import current_platform

from benchmarks import cases, gpu, models, tables
from vllm_plugin.cli.bench.workload import Measure, Workload


@pytest.fixture
def create_case(tmp_path, monkeypatch):
    """Save a tiny model under `tmp_path`, and return a function that creates a case for it."""
    tiny = models.MODELS["Qwen3-0.6B"]._replace(shape=(1, 64, 64, 2, 1, 32, 1024, True))
    monkeypatch.setitem(models.MODELS, "tiny", tiny)
    monkeypatch.setattr(tables, "RESULTS_PATH", tmp_path / "results.json")
    monkeypatch.setattr(gpu, "describe_machine", lambda: "any")
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")
    models.save_model_files("tiny", tmp_path / "tiny")

    def create_tiny_case(name, sampled=(), setting=None, **options):
        options |= {"baselines": (), "batches": (2,), "new_tokens": 8, "requests": 20}
        workload = Workload((), "tiny", "bfloat16", 4096, current_platform.device_type, **options)
        return cases.Case(name, workload, kv_cache_gib=0.1, sampled=sampled, setting=setting)

    return create_tiny_case


@pytest.mark.slow
def test_group_records_each_case_whose_engines_ran(tmp_path, create_case):
    sampled = tuple(metric.bind(2) for metric in cases.SAMPLING)
    served_measures = Measure.SPEED, Measure.ARRIVALS
    group = (
        create_case("invalid", measure=(Measure.SPEED,), quantization="unknown"),
        create_case("llm", sampled, measure=(Measure.SPEED,)),
        create_case("served", sampled, measure=served_measures, interface="serve"),
        create_case("start-up", measure=(Measure.START_UP,)),
    )
    assert not gpu.measure_group(cases.Group(group, max_engines=2), tmp_path, tmp_path)
    assert "unknown" in (tmp_path / "invalid-splice.log").read_text()
    results = {name: case["results"]["splice"] for name, case in tables.load_cases().items()}
    assert results.pop("start-up")["Warm: Init engine, s"] > 0
    assert results.keys() == {"llm", "served"}
    assert all(each[metric.label] > 0 for each in results.values() for metric in sampled)
    assert results["served"]["p99 first token, ms"] > 0
    assert all(each["Output tokens/s, batch 2"] > 0 for each in results.values())


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["LoRA", "JSON schema", "n-gram speculation"])
def test_a_case_with_a_setting_is_measured(tmp_path, create_case, setting):
    case = create_case(setting, (cases.THROUGHPUT.bind(2),), setting, measure=())
    assert gpu.measure_group(cases.Group((case,)), tmp_path, tmp_path)
    assert tables.load_cases()[setting]["results"]["splice"]["Output tokens/s, batch 2"] > 0
