"""The differences between cache keys, and the redaction of their values."""

import json

import pytest

from vllm_plugin.compiler.cache import keys
from vllm_plugin.compiler.cache.differences import explain_miss
from vllm_plugin.compiler.cache.redaction import get_model_name


def test_a_miss_names_the_change_from_the_nearest_key():
    stored = [{"a": 1, "b": 1, "path": "#1"}, {"a": 2, "b": 2, "path": "#1"}]
    current = {"a": 2, "b": 3, "path": "#2"}
    assert explain_miss([{"key": key} for key in stored], current).startswith("b (2 to 3), path ")


def test_a_miss_shows_the_values_of_a_string_setting(configure):
    old, new = (
        keys.get_config_factors(configure(dtype=dtype)) for dtype in ("float32", "bfloat16")
    )
    assert "model.dtype (torch.float32 to torch.bfloat16)" in explain_miss([{"key": old}], new)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("Qwen/Qwen3-8B", "Qwen/Qwen3-8B"),
        ("/hub/models--Qwen--Qwen3-8B/snapshots/0123abc", "Qwen/Qwen3-8B"),
        ("/home/someone/tuned/", "tuned"),
        ("s3://user:secret@bucket?signature=secret", "bucket"),
    ],
)
def test_a_models_name_has_no_path_or_credentials(model, expected):
    assert get_model_name(model) == expected


def test_a_key_contains_no_secret_or_path(configure, model):
    key = keys.get_config_factors(configure(additional_config={"token": "a-secret"}))
    assert key["additional.token"] != keys.get_config_factors(configure()).get("additional.token")
    assert "a-secret" not in json.dumps(key)
    assert model("qwen3") not in json.dumps(key)
