"""A vllm-ascend command line works as it stands, or stops with the flag to change."""

import copy
import json
import re
import shlex
import shutil
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.npu.serving import MOE_SHAPE, count_warnings, get_matches, needs_fake_cann
from tests.support import migration_table
from tests.support.drafts import save_speculative_models
from tests.support.engines import (
    assert_greedy_decoding,
    create_prompts,
    get_report,
    open_engine,
)
from tests.support.modelslim import save_modelslim
from tests.unit.config.user_settings import get_user_settings
from vllm_plugin.cli.engine import parse_engine_args
from vllm_plugin.config import BACKEND, UserSettings
from vllm_plugin.devices.npu import migration
from vllm_plugin.devices.npu.migration_table import TABLE, Ignored, Mapped, Rejected

NORM_QUANT_RULES = frozenset({"add_rms_norm_quantize", "add_rms_norm_dynamic_quantize"})
SEQUENCE_PARALLEL = UserSettings(sequence_parallel=True)
# By command line, with its variables first: the settings that it must give.
ACCEPTED = {
    """TASK_QUEUE_ENABLE=1 HCCL_OP_EXPANSION_MODE=AIV VLLM_USE_V1=1 DENSE --served-model-name chat
    --trust-remote-code --async-scheduling --distributed_executor_backend "mp" --block-size 128
    --tensor-parallel-size 2 --max-num-batched-tokens 40960 --gpu-memory-utilization 0.85
    --compilation-config '{"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [1,24]}'
    --additional-config '{"enable_flashcomm1": true, "pa_shape_list": [24]}'""": SEQUENCE_PARALLEL,
    """VLLM_ASCEND_ENABLE_FLASHCOMM1=1 VLLM_ASCEND_ENABLE_FUSED_MC2=2 HCCL_BUFFSIZE=512 MOE
    VLLM_ASCEND_BALANCE_SCHEDULING=1 --data-parallel-size 2 --data-parallel-size-local 2 --seed 7
    --enable-expert-parallel --no-enable-prefix-caching --enforce-eager""": SEQUENCE_PARALLEL,
    """DENSE --pipeline-parallel-size 2 --enable-chunked-prefill --safetensors-load-strategy lazy
    --additional-config '{"enable_cpu_binding": "True", "weight_nz_mode": 2, "refresh": true,
    "scheduler_config": {"profiling_chunk_config": {"enabled": true}},
    "ascend_compilation_config": {"enable_npugraph_ex": false}}'""": UserSettings(),
    """VLLM_ASCEND_ENABLE_NZ=0 MOE --additional_config='{"torchair_graph_config": {"enabled": true,
    "graph_batch_sizes": [16]}, "ascend_scheduler_config": {"enabled": true},
    "eplb_config": {"dynamic_eplb": false}, "finegrained_tp_config": {}, "dump_config_path": null,
    "ascend_compilation_config": {"fuse_norm_quant": false}}'""": UserSettings(
        disabled_rules=NORM_QUANT_RULES, nz_weights=False
    ),
}
# By command line: what the error must name.
STOPPED = {
    "DENSE --quantization ascend": "--quantization",
    "MOE -tp 2 --enable-expert-parallel --enable-eplb": "--enable-eplb",
    "DENSE --block-size 32": "--block-size",
    "DENSE --kv-cache-dtype fp8": "--kv-cache-dtype",
    "TASK_QUEUE_ENABLE=2 DENSE": "TASK_QUEUE_ENABLE=2",
    "DENSE -tp 2 --prefill-context-parallel-size 2": "--prefill-context-parallel-size",
    "DENSE --worker-cls vllm_ascend.xlite.xlite_worker.XliteWorker": "--worker-cls",
    """DENSE --speculative-config '{"method": "suffix", "num_speculative_tokens": 3}'""": (
        "--speculative-config"
    ),
    """DENSE --kv-transfer-config '{"kv_connector": "MooncakeConnectorV1", "kv_port": "30000",
    "kv_role": "kv_producer", "kv_connector_extra_config": {"prefill": {"tp_size": 1}}}'""": (
        "MooncakeConnectorV1.*--kv-transfer-config"
    ),
    """MOE --additional-config '{"eplb_config": {"dynamic_eplb": true},
    "finegrained_tp_config": {"lmhead_tensor_parallel_size": 2}}'""": (
        "eplb_config.dynamic_eplb from --additional-config.*\n.*lmhead_tensor_parallel_size"
    ),
    """DENSE --additional-config '{"enable_flashcomm1": "maybe"}'""": "enable_flashcomm1.*'maybe'",
    "VLLM_ASCEND_ENABLE_NZ=all DENSE": "VLLM_ASCEND_ENABLE_NZ.*'all'",
}


@pytest.fixture
def parse_command(model, monkeypatch):
    """Return a function from the variables and the flags of `vllm serve` to its config."""
    models = {"DENSE": model("qwen3"), "MOE": model("qwen3_moe", **MOE_SHAPE)}

    def create_config(command):
        flags = []
        for word in shlex.split(command):
            if assignment := re.fullmatch(r"([A-Z_\d]+)=(.*)", word, re.DOTALL):
                monkeypatch.setenv(*assignment.groups())
            else:
                flags.append(models.get(word, word))
        return parse_engine_args([*flags, "--skip-tokenizer-init"]).create_engine_config()

    return create_config


@pytest.mark.parametrize("command", ACCEPTED, ids=range(len(ACCEPTED)))
def test_a_command_line_works_as_it_stands(parse_command, command):
    config = parse_command(command)
    assert get_user_settings(config) == ACCEPTED[command]
    assert config.additional_config.keys() <= {"splice"}
    assert config.compilation_config.backend == BACKEND or "--enforce-eager" in command


@pytest.mark.parametrize(
    ("method", "family", "flags"),
    [
        ("mtp", "deepseek_v3", "--data-parallel-size 2 --enable-expert-parallel --max-num-seqs 16"),
        ("eagle3", None, "--tensor-parallel-size 2 --async-scheduling"),
    ],
)
def test_a_modelslim_command_line_with_speculation_works(
    parse_command, tmp_path, method, family, flags
):
    target, speculation = save_speculative_models(tmp_path, method, family)
    quantized, _ = save_modelslim(target, tmp_path / "modelslim", {"proj": "W8A8_DYNAMIC"})
    speculation |= {"enforce_eager": True} if method == "mtp" else {"draft_tensor_parallel_size": 1}
    config = parse_command(
        f"""{quantized} {flags} --quantization ascend --no-enable-prefix-caching
        --speculative-config '{json.dumps(speculation)}'
        --compilation-config '{{"cudagraph_mode":"FULL_DECODE_ONLY"}}'"""
    )
    assert (config.quant_config.get_name(), config.speculative_config.method) == ("ascend", method)


@pytest.mark.parametrize("command", STOPPED, ids=range(len(STOPPED)))
def test_a_command_line_stops_with_the_flag_to_change(parse_command, command):
    with pytest.raises(ValueError, match=STOPPED[command]):
        parse_command(command)


@pytest.mark.parametrize(
    "flags",
    [
        "--additional-config.ascend_compilation_config.fuse_norm_quant=false",
        "--additional_config.ascend-compilation-config.fuse-norm-quant False",
        """--additional-config '{" Ascend_Compilation_Config": {"FUSE_NORM_QUANT": 0}}'""",
        """--additional-config '{"ascend_compilation_config.fuse_norm_quant": "off"}'""",
    ],
)
def test_each_spelling_of_a_key_gives_the_same_settings(parse_command, flags):
    assert get_user_settings(parse_command(f"DENSE {flags}")).disabled_rules == NORM_QUANT_RULES


@given(
    st.sampled_from([("1", True), ("true", True), ("on", True), ("0", False), ("false", False)]),
    st.sampled_from([str.lower, str.upper, str.title]),
    st.text(" \t\r\n", max_size=2),
)
def test_case_and_whitespace_do_not_change_a_boolean(case, change_case, whitespace):
    text, expected = case
    assert migration._parse_boolean(whitespace + change_case(text) + whitespace) is expected


def test_a_key_overrides_its_variable_and_the_splice_section_overrides_both(configure, monkeypatch):
    monkeypatch.setenv("VLLM_ASCEND_ENABLE_FLASHCOMM1", "1")
    given_keys = {
        "enable_flashcomm1": False,
        "weight_nz_mode": 0,
        "ascend_compilation_config": {"fuse_norm_quant": False},
        "splice": {"nz-weights": True, "disabled_rules": "rms_norm"},
    }
    config = configure(additional_config=(additional_config := copy.deepcopy(given_keys)))
    expected = UserSettings(disabled_rules=NORM_QUANT_RULES | {"rms_norm"})
    assert get_user_settings(config) == get_user_settings(replace(config)) == expected
    assert additional_config == given_keys


def test_each_entry_does_what_the_table_says(configure, monkeypatch, log):
    base_config = configure()
    for name, entry in {name: each for each in TABLE for name in each.names}.items():
        config, value = copy.copy(base_config), getattr(entry, "value", True)
        log.clear()
        with monkeypatch.context() as patch:
            if name.isupper():
                patch.setenv(name, json.dumps(value))
            else:
                config.additional_config = {name: value}
            if isinstance(entry, Rejected):
                with pytest.raises(ValueError, match=name):
                    migration.translate_settings(config)
                continue
            migration.translate_settings(config)
        assert count_warnings(log, name) == isinstance(entry, Ignored)
        section = dict(entry.settings) if isinstance(entry, Mapped) else {}
        if "disabled_rules" in section:
            section["disabled_rules"] = sorted(section["disabled_rules"])
        assert config.additional_config.get("splice", {}) == section


def test_each_mapping_gives_valid_settings(configure):
    keys = {entry.names[0]: entry.value for entry in TABLE if isinstance(entry, Mapped)}
    assert get_user_settings(configure(additional_config=keys)) != UserSettings()


def test_unknown_keys_and_variables_are_named(configure, monkeypatch, log):
    monkeypatch.setenv("VLLM_ASCEND_NEW_PATH", "1")
    keys = {"ascend_compilation_config": {"fuse_norm_qaunt": False}, "ascend_new_config": {}}
    assert get_user_settings(configure(additional_config=keys)) == UserSettings()
    for name in "VLLM_ASCEND_NEW_PATH", "fuse_norm_qaunt", "ascend_new_config":
        assert count_warnings(log, name) == 1


def test_the_documented_table_is_current():
    page = migration_table.PAGE.read_text()
    assert page == migration_table.update_table(page), "Run python -m tests.support.migration_table"
    names = [name for entry in TABLE for name in entry.names]
    assert len(names) == len(set(names))


@pytest.mark.slow
def test_an_engine_serves_with_the_translated_settings(model, monkeypatch):
    monkeypatch.setenv("VLLM_ASCEND_ENABLE_FLASHCOMM1", "1")
    keys = {"ascend_compilation_config": {"fuse_qknorm_rope": False}, "enable_cpu_binding": True}
    graphs = {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [4]}
    options = {"dtype": "float16", "additional_config": keys, "compilation_config": graphs}
    with open_engine(model("qwen3"), **options) as llm:
        assert_greedy_decoding(llm, create_prompts(5, 9), 4, 0.03)
        report = get_report(llm)
    assert report["steps"]["whole"] == 3
    assert all(each and "qk_norm_rope_kv_write" not in each for each in get_matches(report))


@needs_fake_cann
def test_a_310p_is_rejected_by_name_before_the_weights_load(model, monkeypatch, tmp_path):
    monkeypatch.setenv("FAKE_CANN_SOC", "Ascend310P3")
    shutil.copy(f"{model('qwen3')}/config.json", tmp_path)
    with (
        pytest.raises(ValueError, match=r"Ascend310P3.*Atlas 300I"),
        open_engine(str(tmp_path), dtype="float16", enforce_eager=True),
    ):
        pass
