"""The example of docs/fusion.md: a fusion rule from another package, installed with pip."""

import shutil
import subprocess
import sys

import pytest

from tests.support import REPOSITORY_ROOT
from tests.support.engines import assert_serves_correctly, get_report, open_engine
from tests.support.models import LAYERS
from vllm_plugin.fusion.rule_registry import load_rules

EXAMPLE_DIRECTORY = REPOSITORY_ROOT / "examples" / "fast_gelu"


@pytest.fixture
def installed_module(tmp_path, monkeypatch):
    """Install the example package for one test, and yield the path of its module."""
    source, site = shutil.copytree(EXAMPLE_DIRECTORY, tmp_path / "source"), tmp_path / "site"
    options = "--quiet", "--no-index", "--no-build-isolation", "--target", site
    subprocess.check_call([sys.executable, "-m", "pip", "install", *options, source])
    monkeypatch.syspath_prepend(site)
    load_rules.cache_clear()
    yield site / "splice_fast_gelu.py"
    load_rules.cache_clear()
    sys.modules.pop("splice_fast_gelu", None)


def test_the_rule_matches_and_its_source_is_in_the_cache_key(
    model, installed_module, configure, log
):
    checkpoint = model("gpt2", activation_function="gelu_fast")
    with open_engine(checkpoint) as llm:
        assert_serves_correctly(llm)
        report = get_report(llm)
    assert {entry["matches"]["fast_gelu"] for entry in report["ranges"]} == {LAYERS}
    assert "inductor" not in report["seconds"]
    assert configure(additional_config={"splice": {"disabled_rules": ["fast_gelu"]}})

    installed_module.write_text(installed_module.read_text() + "# Edited.\n")
    with open_engine(checkpoint) as llm:
        report = get_report(llm)
    assert report["traces"] == 0 and "fuse" in report["seconds"]
    assert "rule fast_gelu changed" in log.text


def test_the_docs_contain_the_complete_example():
    docs = (REPOSITORY_ROOT / "docs" / "fusion.md").read_text()
    for name in "pyproject.toml", "splice_fast_gelu.py":
        assert (EXAMPLE_DIRECTORY / name).read_text() in docs
