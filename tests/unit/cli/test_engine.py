"""The command reads `vllm serve`'s flags, and can add settings without losing the user's."""

import pytest

from vllm_plugin.cli.engine import extend_json_option, parse_engine_args


@pytest.mark.parametrize(
    "user_flags",
    [
        ["--compilation-config", '{"compile_sizes": [2], "cudagraph_mode": "FULL"}'],
        ['-cc={"compile_sizes": [2]}'],
        ["-cc.compile_sizes=[2]", "-cc.cudagraph_mode", "FULL"],
        ["--compilation_config.compile_sizes", "[2]"],
        ["--config", "settings.yaml"],
    ],
    ids=" ".join,
)
def test_overrides_merge_with_every_flag_syntax(tmp_path, monkeypatch, user_flags):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "settings.yaml").write_text("compilation-config:\n  compile_sizes: [2]\n")
    flags = ["org/model", *user_flags, "--additional-config.splice.in_flight_ms=7"]
    flags = extend_json_option(flags, "compilation_config", {"cudagraph_mode": "NONE"})
    flags = extend_json_option(flags, "additional_config", {"splice": {"whole_steps": False}})
    arguments = parse_engine_args(flags)
    compilation = arguments.compilation_config
    assert (compilation.compile_sizes, compilation.cudagraph_mode.name) == ([2], "NONE")
    assert arguments.additional_config == {"splice": {"in_flight_ms": 7, "whole_steps": False}}
    assert arguments.model == "org/model"
