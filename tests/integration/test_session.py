"""A compile session holds the state of compilation, and never reads it back from the report."""

import pytest
import torch
from vllm.config import set_current_vllm_config

from tests.support.marks import cpu_only
from tests.support.tiny_models import WIDTH, create_model_class, create_session
from vllm_plugin.compiler.tracing import register_compiled_modules

pytestmark = cpu_only


@pytest.fixture
def compiled(configure):
    """Yield a session, and its one module after a compile-only call."""
    torch._dynamo.reset()
    config = configure({"compile_sizes": [4]}, dtype="float32")
    session = create_session(config, cache_directory=None)
    with set_current_vllm_config(config), register_compiled_modules(session):
        module = create_model_class()().requires_grad_(False)
    session.is_compile_only = True
    assert torch.equal(module(torch.ones(40, WIDTH)), torch.zeros(40, WIDTH))
    session.is_compile_only = False
    yield session, module
    module.cleanup()


def test_warm_ranges_do_not_depend_on_the_report(compiled):
    session, module = compiled
    (model,) = session.traced_models
    all_counts = model.get_cold_token_counts()
    assert len(all_counts) == len(model.plan.ranges) > 1
    session.report.mark_ready()
    for executable in model.executables.values():
        executable.report.warmed = True
    module(torch.ones(4, WIDTH))
    assert model.get_cold_token_counts() == [counts for counts in all_counts if counts != [4]]


def test_a_recompiled_range_is_cold_again(compiled):
    session, module = compiled
    (model,) = session.traced_models
    module(torch.ones(4, WIDTH))
    assert [4] not in model.get_cold_token_counts()
    model.invalidate()
    assert [4] in model.get_cold_token_counts()
