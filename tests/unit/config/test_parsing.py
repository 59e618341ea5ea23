"""Valid settings are parsed in every syntax, and an invalid one is rejected by name."""

import dataclasses
import json
import re

import pytest
from vllm import LLM, EngineArgs
from vllm.config import CompilationConfig, CUDAGraphMode
from vllm.utils.argparse_utils import FlexibleArgumentParser

from tests.unit.config.user_settings import get_user_settings
from vllm_plugin.config import UserSettings


def test_every_flag_syntax_gives_the_same_settings(model, configure, tmp_path):
    compilation = {"compile_sizes": [2, 40], "compile_ranges_endpoints": [8, 64]}
    compilation |= {"cudagraph_mode": "PIECEWISE"}
    additional = {"splice": {"disabled_rules": ["silu_mul", "linear_add"]}}
    additional["splice"] |= {"whole_steps": False, "in_flight_ms": 2.5}
    # JSON is YAML's flow style.
    (tmp_path / "flow.yaml").write_text(
        json.dumps({"compilation-config": compilation, "additional-config": additional})
    )
    (tmp_path / "block.yaml").write_text(
        "compilation_config:\r\n  compile_sizes: [40, 2]\r\n  cudagraph_mode: piecewise\r\n"
        "  compile_ranges_endpoints:\r\n    - 64\r\n    - 8\r\n"
        "additional_config:\r\n  splice:\r\n    disabled_rules: silu_mul, linear_add\r\n"
        "    whole_steps: off\r\n    in_flight_ms: '2.5'\r\n"
    )
    dotted = ["-cc.compile_sizes=[2,40]", "-cc.compile_ranges_endpoints+", "8,64"]
    dotted += ["-cc.cudagraph_mode", "piecewise"]
    dotted += ["--additional-config.splice.disabled_rules", "silu_mul,linear_add"]
    dotted += ["--additional-config.splice.whole_steps", "False"]
    dotted += ["--additional-config.splice.in_flight_ms=2.5"]
    appended = ["-cc.compile_sizes+", "2, 40", "-cc.compile_ranges_endpoints+=8,64"]
    appended += ["-cc.cudagraph_mode=Piecewise"]
    appended += ["--additional_config.splice.disabled-rules+", "silu_mul, linear_add"]
    appended += ["--additional_config.splice.whole-steps=0"]
    appended += ["--additional_config.splice.in-flight-ms", "2.5"]
    variants = [
        [
            "--compilation-config",
            json.dumps(compilation),
            "--additional-config",
            json.dumps(additional),
        ],
        dotted,
        appended,
        ["-O3", *dotted],
        ["--config", str(tmp_path / "flow.yaml")],
        ["--config", str(tmp_path / "block.yaml")],
    ]

    def get_compared_fields(config):
        resolved = config.compilation_config
        sizes = sorted(resolved.compile_sizes), resolved.compile_ranges_endpoints
        return resolved.backend, resolved.cudagraph_mode, sizes, get_user_settings(config)

    expected = get_compared_fields(configure(compilation, additional_config=additional))
    assert expected[:3] == ("splice", CUDAGraphMode.PIECEWISE, ([2, 40], [8, 64, 256]))
    parser = FlexibleArgumentParser()
    serve = EngineArgs.add_cli_args(parser.add_subparsers().add_parser("serve"))
    serve.add_argument("directory")
    serve.add_argument("--config")
    common = ["serve", model("qwen3"), "--skip-tokenizer-init", "--max-num-batched-tokens", "256"]
    for flags in variants:
        arguments = parser.parse_args([*common, *flags])
        arguments.model = arguments.directory
        assert (
            get_compared_fields(EngineArgs.from_cli_args(arguments).create_engine_config())
            == expected
        )


@pytest.mark.parametrize(
    ("compilation", "error_pattern"),
    [
        ({"compile_sizes": [0]}, r"compile_sizes \w+ 0\b"),
        ({"compile_sizes": ["all"]}, "compile_sizes.*'all'"),
        ({"compile_sizes": [8, 257]}, r"\[257\].*max_num_batched_tokens=256"),
        ({"compile_ranges_endpoints": [-4]}, "compile_ranges_endpoints.*-4"),
        ({"compile_ranges_endpoints": [2.5]}, "compile_ranges_endpoints"),
        ({"cudagraph_capture_sizes": [0, 4]}, r"cudagraph_capture_sizes \w+ 0\b"),
        ({"compile_sizes": ["8.5"]}, "compile_sizes.*'8.5'"),
        ({"compile_size": [8]}, "compile_size"),
        ({"splice": {"whole_steps": False}}, "'splice'.*CompilationConfig"),
        ({"whole_steps": False}, "'whole_steps'.*CompilationConfig"),
        ({"cudagraph_mode": "x"}, "cudagraph_mode.*'X'.*NONE, PIECEWISE, FULL"),
        ({"backend": "openxla"}, "backend.*'openxla'"),
        ({"cudagraph_num_of_warmups": 3}, "cudagraph_num_of_warmups"),
        ({"fast_moe_cold_start": True}, "fast_moe_cold_start"),
        ({"use_breakable_cudagraph": True}, "use_breakable_cudagraph"),
        ({"pass_config": {"fuse_everything": True}}, "fuse_everything"),
    ],
)
def test_an_invalid_setting_is_named(model, compilation, error_pattern):
    with pytest.raises(ValueError, match=error_pattern):
        LLM(model("qwen3"), max_num_batched_tokens=256, compilation_config=compilation)


@pytest.mark.parametrize(
    ("section", "error_pattern"),
    [
        ({"disabled_rule": []}, "'disabled_rule'.*'disabled_rules'"),
        ({"disabled_rules": ["silu"]}, "splice.disabled_rules.*'silu'.*'silu_mul'"),
        ({"disabled_rules": 3}, "splice.disabled_rules.*list.*3"),
        ({"whole_steps": "sometimes"}, "splice.whole_steps.*'sometimes'.*boolean"),
        ({"in_flight_ms": "5ms"}, "splice.in_flight_ms.*'5ms'.*number"),
        ({"in_flight_ms": -1}, "splice.in_flight_ms.*-1.* 0"),
        ("off", "additional_config.splice.*'off'"),
    ],
)
def test_an_invalid_splice_setting_is_named(configure, section, error_pattern):
    with pytest.raises(ValueError, match=error_pattern):
        configure(additional_config={"splice": section})


@pytest.mark.parametrize(
    ("key", "remedy"),
    [
        ("Splice", '{"splice": {"KEY": VALUE}}'),
        ("SPLICE ", '{"splice": {"KEY": VALUE}}'),
        ("vllm-splice", '{"splice": {"KEY": VALUE}}'),
        ("splice_config", '{"splice": {"KEY": VALUE}}'),
        ("splice.whole_steps", '{"splice": {"whole_steps": VALUE}}'),
        ("whole_steps", '{"splice": {"whole_steps": VALUE}}'),
        ("Disabled-Rules", '{"splice": {"disabled_rules": VALUE}}'),
    ],
)
def test_a_misplaced_key_is_rejected(configure, key, remedy):
    with pytest.raises(ValueError, match=f"'{key}'.*{re.escape(remedy)}"):
        configure(additional_config={key: {}})


def test_keys_of_vllm_and_of_other_plugins_are_kept(configure, log):
    config = configure(additional_config={"other_plugin": {"a": 1}}, gdn_prefill_backend="triton")
    assert config.additional_config == {"other_plugin": {"a": 1}, "gdn_prefill_backend": "triton"}
    assert "['other_plugin']" in log.text


@pytest.mark.parametrize("section", [None, {}, {"disabled_rules": None}])
def test_an_empty_section_gives_the_defaults(configure, section):
    assert get_user_settings(configure(additional_config={"splice": section})) == UserSettings()


def test_the_docs_list_every_field(pytestconfig):
    page = (pytestconfig.rootpath / "docs" / "configuration.md").read_text()
    fields = [field.name for field in dataclasses.fields(CompilationConfig) if field.init]
    fields += [field.name for field in dataclasses.fields(UserSettings)]
    assert [name for name in fields if f"`{name}`" not in page] == []
