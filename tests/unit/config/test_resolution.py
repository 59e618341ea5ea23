"""The choice of pipeline, scheduler and rules, and the record of resolved settings."""

import dataclasses
import itertools
import pickle
import re

import pytest
from vllm.config.utils import replace
from vllm.logger import _print_warning_once

from tests.support.cache_corruption import get_warnings
from tests.support.marks import cpu_only
from tests.unit.config.user_settings import get_user_settings
from vllm_plugin.config import UserSettings, get_resolved_settings
from vllm_plugin.config.resolution import RULE_BY_PASS_FLAG
from vllm_plugin.patches.compilation_settings import attach_resolved_settings
from vllm_plugin.steps import SCHEDULER_CLASS_NAME


@pytest.mark.parametrize(
    ("compilation", "reason"),
    [
        ({"backend": "inductor"}, "'inductor'"),
        ({"mode": 1}, "STOCK_TORCH_COMPILE"),
        ({"mode": 2}, "DYNAMO_TRACE_ONCE"),
        ({"inductor_passes": {"post_grad_custom_pre_pass": "copy.copy"}}, "inductor_passes"),
        ({"inductor_compile_config": {"max_autotune": True}}, "inductor_compile_config"),
        ({"inductor_compile_config": {"combo_kernels": False}}, "inductor_compile_config"),
        ({"compile_cache_save_format": "unpacked"}, "compile_cache_save_format"),
        ({"compile_mm_encoder": True}, "compile_mm_encoder"),
        ({"dynamic_shapes_config": {"type": "unbacked"}}, "dynamic_shapes_config"),
        ({"ir_enable_torch_wrap": False}, "ir_enable_torch_wrap"),
        ({"pass_config": {"eliminate_noops": False}}, "pass_config.eliminate_noops"),
    ],
)
def test_inductor_settings_fall_back_to_vllms_pipeline(configure, log, compilation, reason):
    config = configure(compilation)
    assert config.compilation_config.backend == "inductor"
    assert reason in (fallback_reason := get_resolved_settings(config).fallback_reason)
    assert log.text.count(fallback_reason) == 1


@pytest.mark.parametrize("compilation", [{}, {"inductor_compile_config": {"max_autotune": True}}])
def test_resolved_settings_survive_pickling_and_rebuilding(configure, compilation):
    config = configure(compilation, additional_config={"splice": {"in_flight_ms": 2}})
    expected = get_resolved_settings(config)
    assert expected.in_flight_ms == 2 and expected.has_default_graph_mode
    received = pickle.loads(pickle.dumps(config))
    received.__post_init__()  # As the engine process does.
    assert get_resolved_settings(received) == expected
    draft = replace(received, cache_config=replace(received.cache_config))
    assert get_resolved_settings(draft) == expected


def test_resolved_settings_are_excluded_from_the_config_hash(configure):
    config = configure()
    expected = config.compile_factors()
    changed = dataclasses.replace(get_resolved_settings(config), ranks_on_host=7)
    attach_resolved_settings(config, changed)
    assert config.compile_factors() == expected


@cpu_only
def test_ranks_on_host_counts_all_data_parallel_engines(configure):
    config = configure(data_parallel_size=2)
    # As vLLM does in each engine of a dense model.
    config.parallel_config.data_parallel_size = config.parallel_config.data_parallel_size_local = 1
    config.__post_init__()
    assert get_resolved_settings(config).ranks_on_host == 2


@pytest.mark.parametrize(
    "compilation", [{}, {"mode": 3}, {"pass_config": {"fuse_act_quant": False}}]
)
def test_vllms_defaults_are_not_user_settings_in_a_rebuilt_config(configure, compilation):
    config = configure(compilation)
    config.__post_init__()  # As the engine process does.
    assert config.compilation_config.backend == "splice"
    assert get_user_settings(config) == UserSettings()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, SCHEDULER_CLASS_NAME.rpartition(".")[2]),
        ({"scheduler_cls": "vllm.v1.core.sched.scheduler.Scheduler"}, "Scheduler"),
        ({"async_scheduling": False}, "Scheduler"),
        ({"enforce_eager": True}, "AsyncScheduler"),
        ({"enable_mfu_metrics": True}, "AsyncScheduler"),
        ({"additional_config": {"splice": {"whole_steps": False}}}, "AsyncScheduler"),
    ],
)
def test_the_multi_step_scheduler_is_selected_only_where_it_applies(configure, options, expected):
    assert configure(**options).scheduler_config.get_scheduler_cls().__name__ == expected


def test_a_false_pass_flag_disables_the_matching_rule(configure, log):
    additional = {"splice": {"in_flight_ms": 2}}
    config = configure(
        {"pass_config": {"enable_qk_norm_rope_fusion": False}}, additional_config=additional
    )
    assert get_user_settings(config) == UserSettings({"qk_norm_rope_kv_write"}, in_flight_ms=2)
    assert re.search("pass_config.enable_qk_norm_rope_fusion.*qk_norm_rope_kv_write", log.text)


@pytest.mark.parametrize("values", [*itertools.product([None, False, True], repeat=3)], ids=str)
def test_a_rule_is_disabled_only_with_a_false_flag_and_no_true_one(configure, log, values):
    _print_warning_once.cache_clear()  # Otherwise only the first test could see vLLM's warning.
    rope_flags = [flag for flag in RULE_BY_PASS_FLAG if "rope" in flag]
    flags = dict(zip(rope_flags, values, strict=True))
    config = configure({"pass_config": flags})
    config.__post_init__()  # As the engine process does.
    expected = set()
    for rule in RULE_BY_PASS_FLAG.values():
        rule_values = [value for flag, value in flags.items() if RULE_BY_PASS_FLAG[flag] == rule]
        if False in rule_values and True not in rule_values:
            expected.add(rule)
    assert get_user_settings(config).disabled_rules == expected
    assert config.compilation_config.backend == "splice"
    assert "will be disabled" not in log.text


@pytest.mark.parametrize(
    ("flag", "backend"), [("fuse_act_padding", ""), ("fuse_rope_kvcache", "inductor")]
)
def test_an_ignored_pass_flag_gets_a_warning(configure, log, flag, backend):
    config = configure({"pass_config": {flag: True}, "backend": backend})
    assert getattr(config.compilation_config.pass_config, flag) is False
    assert any(f"pass_config.{flag} " in warning for warning in get_warnings(log))
