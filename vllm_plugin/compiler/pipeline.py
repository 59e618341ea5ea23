"""The compiler pipeline: from one trace to an executable for each compile range."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

from vllm.utils.mem_utils import active_peak_tracker

from vllm_plugin.compiler.cache.encoding import Encoder, decode_value
from vllm_plugin.compiler.cache.index import RangeEntry
from vllm_plugin.compiler.cache.range_keys import open_range_index
from vllm_plugin.compiler.codegen import RangeCodeGenerator, load_range_code
from vllm_plugin.compiler.executable import Executable, link_executable
from vllm_plugin.compiler.range_planning import RangePlanner, probe_size_limited_rules
from vllm_plugin.compiler.self_check import find_fused_calls
from vllm_plugin.compiler.session import CompileSession
from vllm_plugin.compiler.split import split_graph
from vllm_plugin.compiler.trace import Trace
from vllm_plugin.fx.launches import list_layer_launches
from vllm_plugin.log import logger
from vllm_plugin.ranges import RangePlan, TokenRange


@contextmanager
def _exclude_from_memory_profile() -> Iterator[None]:
    """Keep the compiler's scratch memory out of the activation peak of vLLM's profiling run."""
    tracker = active_peak_tracker.get()
    peak = tracker.allocated_peak() if tracker else 0
    yield
    if tracker:
        tracker.exclude_since(peak)


@_exclude_from_memory_profile()
def compile_trace(
    session: CompileSession, trace: Trace, planner: RangePlanner, model_name: str
) -> tuple[RangePlan, dict[TokenRange, Executable]]:
    """Return the compile ranges of `trace`, and the self-checked executable of each.

    All tensor-parallel ranks must call this together. Ranks that hit the cache and ranks that miss
    it run the same collectives: one each to select kernels and plan ranges, then the self-check's.
    """
    report, passes = session.report, session.passes

    # Open the cache's index, select the kernels, and plan the ranges.
    with report.time_phase("cache"):
        index = open_range_index(session, trace)
    endpoints, unmatched_rules, competing = probe_size_limited_rules(session, trace, index)
    selection = session.selector.select_kernels(
        model_name, competing, trace.shapes.hints, planner.max_tokens
    )
    kernel_endpoints = sorted({*endpoints, *selection.get_endpoints()})
    plan, has_kernel_endpoints = planner.plan_ranges(trace, kernel_endpoints)
    logger.info("Compile ranges of %s: %s.", model_name, ", ".join(map(str, plan.ranges)))

    while True:
        # Load each range's code from the cache, or else fuse, split and generate it.
        codes, total = {}, len(plan.ranges)
        for number, compile_range in enumerate(plan.ranges, 1):
            choices = selection.get_range_filter(compile_range)
            choices_hash = choices.hash_choices()
            code = cached_code = load_range_code(session, index.get(compile_range, choices_hash))
            if code is None:
                with report.time_phase("fuse"):
                    module = trace.copy_module(compile_range.single_size)
                    unfused_layer = list_layer_launches(module.graph)
                    result = passes.restrict(choices.get_rejection)(module, compile_range)
                with report.time_phase("generate"):
                    entry = RangeEntry(
                        *result,
                        layer=[unfused_layer, list_layer_launches(module.graph)],
                        calls=json.dumps(Encoder()(find_fused_calls(module.graph))),
                        selection=choices_hash,
                    )
                    split = split_graph(module.graph, passes.target.fused_splitting_ops)
                    generator = RangeCodeGenerator(session, trace, compile_range, entry)
                    code = generator.generate_code(split)
                if code.is_cacheable:
                    index.put(compile_range, entry)
                generator.dump_code(module)
            codes[compile_range] = code
            action = f"{'Loaded' if cached_code else 'Built'} range {compile_range}"
            fusions = ", ".join(f"{n} {rule}" for rule, n in code.entry.matches.items() if n)
            logger.info("%s (%d of %d), fusing %s.", action, number, total, fusions or "nothing")
        with report.time_phase("cache"):
            index.save()

        # Self-check the fused ops. If any fails, compile again without its rules.
        with report.time_phase("self_check"):
            calls = {key: decode_value(json.loads(code.entry.calls)) for key, code in codes.items()}
            failures = session.self_check.check_calls(calls, trace.shapes.hints)
        if not failures:
            break
        session.self_check.disable_ops([failures])
        index = open_range_index(session, trace)  # It is now empty, and in memory only.

    # Link, and report the result.
    executables = {key: link_executable(session, trace, key, code) for key, code in codes.items()}
    report.ranges[model_name] = [executable.report for executable in executables.values()]
    for range_report in report.ranges[model_name]:
        range_report.model = model_name
        if not has_kernel_endpoints:  # These reasons are more specific than the kernel's limit.
            range_report.declined |= unmatched_rules
    if index.path:
        report.cache.indexes.append(str(index.path))
    return plan, executables
