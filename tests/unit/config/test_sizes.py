"""The normalisation of `compile_sizes`, and the warnings for sizes that no batch can have."""

import re

import pytest

from tests.support.cache_corruption import get_warnings
from tests.support.marks import cpu_only


def test_a_range_endpoint_of_one_becomes_a_compile_size(configure):
    assert configure({"compile_ranges_endpoints": [1]}).compilation_config.compile_sizes == [1]


@pytest.mark.parametrize("options", [{"enforce_eager": True}, {"optimization_level": 0}])
def test_compile_sizes_without_compilation_get_a_warning(configure, log, options):
    configure({"compile_sizes": [8]}, **options)
    assert any(re.search("compile_sizes.*NONE", warning) for warning in get_warnings(log))


@cpu_only
def test_a_size_that_the_cpu_does_not_pad_gets_no_warning(configure, log):
    configure({"compile_sizes": [8], "prefill_cudagraph_capture_token_sizes": [64]})
    configure({"compile_sizes": [20, 60], "prefill_cudagraph_capture_token_sizes": [64]})
    (warning,) = [warning for warning in get_warnings(log) if "compile_sizes" in warning]
    assert "compile_sizes [60]" in warning


def test_a_padded_compile_size_logs_the_reachable_sizes(configure, log):
    configure({"compile_sizes": [3, 8, 99], "cudagraph_capture_sizes": [4, 8]})
    assert re.search(r"compile_sizes \[3\].*\[4, 8\].* 8\b", log.text)


@cpu_only
def test_a_size_rounded_for_speculation_logs_the_reachable_sizes(configure, log):
    speculation = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 3}
    sizes = {"compile_sizes": [5], "cudagraph_capture_sizes": [4, 12]}
    configure(sizes, speculative_config=speculation)
    assert re.search(r"compile_sizes \[5\].*speculative.*\[4, 6, 12\]", log.text)
