"""The selector without an engine: margins, the time limit, errors, the cache and the search."""

import json
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.nn import functional

from tests.support.fake_timer import VENDOR_US, FakeTimer
from tests.support.tiny_models import create_session
from vllm_plugin.compiler.cache import keys
from vllm_plugin.compiler.tuning import measurement
from vllm_plugin.compiler.tuning.benchmark import Case
from vllm_plugin.compiler.tuning.calls import CompetingCalls
from vllm_plugin.compiler.tuning.selection import MARGIN, decide_range, reject_calls
from vllm_plugin.compiler.tuning.timings import Timing
from vllm_plugin.fx.values import NUM_TOKENS, TensorSpec
from vllm_plugin.ops.check_spec import CheckRequest
from vllm_plugin.ops.fused import LINEAR
from vllm_plugin.ops.kernel_set import Competitor, Kernel, KernelSet
from vllm_plugin.ranges import TokenRange

WIDTH = 8
# The ranges are 1, 2 to 4 and 5 to 16, and so there are five cases.
ENDPOINTS, STATIC_MAX_TOKENS = (1, 4, 16), 4
FASTER, SLOWER = VENDOR_US / 2, VENDOR_US * 2
SLOW_TILING, WRONG_TILING, RAISING_TILING, FAST_TILING = TILINGS = [(1,), (2,), (3,), (4,)]
TILING_US = {None: SLOWER, SLOW_TILING: SLOWER * 2, WRONG_TILING: 1, FAST_TILING: FASTER}


def describe_linear(num_outputs, num_tokens=NUM_TOKENS):
    """Return the specs of a call of `linear`."""
    shapes = (num_tokens, WIDTH), (num_outputs, WIDTH)
    return *(TensorSpec.from_shape(s, torch.float32, torch.device("cpu")) for s in shapes), None


@pytest.fixture
def select(configure, tmp_path):
    """Return a function that starts a session, and selects for calls with `num_outputs` columns."""

    def select_kernels(
        timer,
        num_outputs=(WIDTH,),
        cache=tmp_path,
        max_tokens=256,
        time_share=1.0,
        start_tilings=(),
        **settings,
    ):
        used_tilings = []

        def run_linear(x, weight, bias, tiling=None):
            used_tilings.append(tiling)
            if tiling == RAISING_TILING:
                raise RuntimeError("out of shared memory")
            return functional.linear(x, weight, bias) + (tiling == WRONG_TILING)

        competitor = Competitor("BLAS", STATIC_MAX_TOKENS, partial(partial, functional.linear))
        kernel = Kernel(
            run_linear,
            ENDPOINTS,
            competitor=competitor,
            get_tilings=lambda *_: TILINGS,
            get_start_tilings=lambda *_: start_tilings,
        )
        timer = FakeTimer(timer) if callable(timer) else timer
        kernels = KernelSet("cpu", {LINEAR: kernel}, frozenset(), timer=timer)
        session = create_session(configure(additional_config={"splice": settings}), cache, kernels)
        calls = [(LINEAR.name, describe_linear(n)) for n in num_outputs]
        competing = CompetingCalls(calls, [], [1] * len(calls))
        selection = session.selector.select_kernels("model", competing, {}, max_tokens, time_share)

        def get_tiling(num_tokens):
            arguments = torch.ones(num_tokens, WIDTH), torch.ones(WIDTH, WIDTH), None
            session.kernels.kernels[LINEAR].run(*arguments)
            return used_tilings[-1]

        return SimpleNamespace(
            selection=selection,
            used=[choice.rejection is None for choice in selection.choices],
            timer=timer,
            check_calls=lambda: session.self_check.check_calls({TokenRange(2, 4): calls}, {}),
            get_tiling=get_tiling,
            **session.report.as_dict()["kernel_selection"],
        )

    return select_kernels


@pytest.fixture
def clock(monkeypatch):
    """Replace the measurement's clock with one that only advances when `now` is set."""
    state = SimpleNamespace(now=0.0)
    monkeypatch.setattr(measurement, "time", SimpleNamespace(perf_counter=lambda: state.now))
    return state


@pytest.mark.parametrize(
    ("slower_counts", "used", "endpoints"),
    [
        ((), [True, True, True], {1, 4, 16}),
        ((2,), [True, False, True], {1, 4, 16}),
        ((16,), [True, True, False], {1, 4}),
        ((4, 5), [True, False, False], {1}),
        ((1, 2), [False, False, True], {4, 16}),
        ((1, 2, 5), [False, False, False], set()),
    ],
)
def test_a_kernel_must_win_at_both_ends_of_a_range(select, slower_counts, used, endpoints):
    result = select(lambda call: SLOWER if call.num_tokens in slower_counts else FASTER)
    assert (result.used, result.selection.get_endpoints()) == (used, endpoints)


@pytest.mark.parametrize("ratio", [0.99, 1.01])
def test_a_tie_keeps_the_static_choice(select, ratio):
    assert select(lambda call: VENDOR_US * ratio).used == [True, True, False]


@pytest.mark.parametrize(("ratio", "is_used"), [(1.01, True), (1.03, False)])
def test_a_win_in_one_case_is_enough_if_the_other_is_a_tie(select, ratio, is_used):
    result = select(lambda call: VENDOR_US * ratio if call.num_tokens == 16 else FASTER)
    assert result.used == [True, True, is_used]


def test_a_compile_range_uses_only_calls_that_won_at_all_of_its_counts(select):
    selection = select(lambda call: SLOWER if call.num_tokens == 16 else FASTER).selection

    def is_used(start, end, specs):
        return not selection.get_range_filter(TokenRange(start, end)).get_rejection(LINEAR, specs)

    assert is_used(2, 3, describe_linear(WIDTH)) and is_used(3, 3, describe_linear(WIDTH, 3))
    assert not is_used(3, 8, describe_linear(WIDTH))
    assert not is_used(8, 8, describe_linear(WIDTH, 8))
    assert not is_used(2, 3, describe_linear(WIDTH + 1))


@given(gains=st.lists(st.floats(-9, 9), min_size=2, max_size=8))
def test_the_kept_calls_of_a_chain_never_lose_in_total(gains):
    # As in a model, calls that add a residual alternate with calls that fuse the next norm.
    dependencies = [(index, index + 1) for index in range(0, len(gains) - 1, 2)]
    rejections = reject_calls({i: (gain, "slower") for i, gain in enumerate(gains)}, dependencies)
    for first, second in dependencies:
        kept = [index for index in (first, second) if rejections[index] is None]
        options = 0, gains[first], gains[first] + gains[second]
        assert kept != [second]
        assert sum(gains[index] for index in kept) == max(options)


@pytest.mark.parametrize(
    ("options", "mode", "used"),
    [
        ({"kernel_selection": "static"}, "static", [True, True, False]),
        ({"cache": None}, "static", [True, True, False]),
        ({"kernel_selection": "plugin"}, "plugin", [True, True, True]),
    ],
)
def test_nothing_is_timed_without_the_setting_or_the_cache(select, tmp_path, options, mode, used):
    result = select(lambda call: SLOWER, **options)
    assert (result.mode, result.used, result.timer.calls) == (mode, used, [])
    assert not list(tmp_path.glob("splice/timings"))


def test_counts_that_cannot_occur_are_not_timed(select):
    result = select(lambda call: FASTER, max_tokens=3)
    assert [call.num_tokens for call in result.timer.calls] == [1, 2, 3]


def test_what_the_time_limit_leaves_untimed_stays_with_the_vendor(select, clock):
    def get_microseconds(call):
        clock.now += 0.3
        return FASTER

    first = select(get_microseconds, num_outputs=(8, 16))
    assert clock.now == pytest.approx(first.seconds) and first.seconds <= 2
    # The small batches come first.
    assert first.used == [True, True, True, True, False, False]
    assert measurement.TIMEOUT_REASON in first.choices[-1]["reason"]
    second = select(get_microseconds, num_outputs=(8, 16))
    assert (second.choices, second.timer.calls) == (first.choices, [])
    assert all(select(get_microseconds, num_outputs=(8, 16), tiling_search_seconds=1e-3).used)


def test_small_batches_that_time_out_are_timed_by_the_next_start(select, clock):
    def stall_host(call):
        clock.now += 1.5
        return FASTER

    assert select(stall_host).used == [True, False, False]
    assert select(lambda call: FASTER).used == [True, True, False]


def test_small_batches_may_exceed_their_share_of_the_time(select, clock):
    def get_microseconds(call):
        clock.now += 0.3
        return FASTER

    assert select(get_microseconds, time_share=0.25).used == [True, True, False]


def test_an_error_selects_the_vendor_for_one_start(select, log):
    def get_microseconds(call):
        if call.num_tokens == 16:
            raise torch.OutOfMemoryError("no memory")
        return FASTER

    first = select(get_microseconds)
    assert first.used == [True, True, False]
    assert "OutOfMemoryError" in first.choices[-1]["reason"] and "OutOfMemoryError" in log.text
    second = select(lambda call: FASTER)
    assert (second.used, second.timed) == ([True] * 3, 1)


def test_a_timer_that_cannot_start_selects_the_vendor(select):
    class BrokenTimer(FakeTimer):
        def __enter__(self):
            raise RuntimeError("no device")

    assert select(BrokenTimer(lambda call: FASTER)).used == [False] * 3


def test_another_model_reuses_the_timings_of_the_calls_that_it_shares(select):
    select(lambda call: FASTER)
    result = select(lambda call: SLOWER, num_outputs=(WIDTH, 16))
    assert {call.weight_shape for call in result.timer.calls} == {(16, WIDTH)}
    assert result.used == [True, False] * 3


def test_a_replica_adopts_the_timings_that_another_stores_first(select):
    def get_microseconds(call):
        select(lambda call: FASTER)
        return SLOWER

    assert select(get_microseconds).used == [True] * 3


@pytest.mark.parametrize("change", ["corruption", "version", "timer"])
def test_a_corrupt_or_foreign_timing_is_a_miss(select, tmp_path, monkeypatch, change):
    select(lambda call: FASTER)
    timer = FakeTimer(lambda call: SLOWER)
    if change == "corruption":
        (path,) = tmp_path.glob("splice/timings/*")
        path.write_text(path.read_text().replace("5.0", "4.0"))
    elif change == "version":
        versions = keys.get_versions() | {"vllm-splice": "0.0"}
        monkeypatch.setattr(keys, "get_versions", lambda: versions)
    else:
        timer.factors = {"timer": "another"}
    result = select(timer)
    assert (result.used, result.timed) == ([False] * 3, 3)


def test_a_read_only_cache_gives_its_timings_and_keeps_no_others(select, monkeypatch):
    def deny_write(root, name, contents):
        raise PermissionError(name)

    select(lambda call: FASTER)
    monkeypatch.setattr("vllm_plugin.compiler.cache.store._write_atomically", deny_write)
    for _ in range(2):
        result = select(lambda call: SLOWER, num_outputs=(WIDTH, 16))
        assert (result.used, result.timed) == ([True, False] * 3, 3)


def test_the_cache_command_handles_timings(select, splice, tmp_path):
    select(lambda call: FASTER, num_outputs=(8, 16))
    run = partial(splice, "cache")
    options = "--cache-dir", tmp_path
    assert "2 timed calls" in run("list", *options).text
    first, second = (entry["name"] for entry in run("list", *options, "--json").data["entries"])
    assert run("show", first, *options, "--json").data["key"]["call"].startswith("linear(")
    assert run("diff", first, second, *options).text.startswith("call")
    assert run("verify", *options).status == 0
    assert run("prune", *options, "--json").data["files"] == []
    (tmp_path / "splice" / f"{first}.json").write_text(json.dumps({}))
    assert run("verify", *options).status == 1
    assert run("prune", *options, "--json").data["files"] == [f"{first}.json"]
    assert run("prune", *options, "--max-size=0", "--json").data["entries"] == [second]


def test_only_a_faster_and_correct_tiling_wins_and_the_next_start_uses_it(select):
    def get_microseconds(call):
        return TILING_US[call.tiling] if call.num_tokens > 1 else TILING_US[None]

    assert select(get_microseconds).used == [False] * 3
    search = select(get_microseconds, tiling_search_seconds=100)
    assert (search.tried_tilings, search.untried_tilings) == (3 * len(TILINGS), 0)
    after = select(get_microseconds)
    assert after.timer.calls == []
    for result in search, after:
        assert result.used == [False, True, True]
        assert list(map(result.get_tiling, (1, 2, 3, 16))) == [None, *[FAST_TILING] * 3]
    assert select(get_microseconds, kernel_selection="plugin").get_tiling(2) is None


def test_the_first_start_chooses_among_the_start_tilings_and_the_next_keeps_the_choice(select):
    def get_microseconds(call):
        # At 1 token the default is as fast. At 16 the fastest tiling on average loses.
        if call.tiling == FAST_TILING:
            return {1: FASTER, 16: VENDOR_US * 1.1}.get(call.num_tokens, 1)
        return FASTER if call.num_tokens < 5 or call.tiling == SLOW_TILING else SLOWER

    start_tilings = SLOW_TILING, RAISING_TILING, FAST_TILING
    cold, warm = (select(get_microseconds, start_tilings=start_tilings) for _ in range(2))
    assert (cold.timed, warm.timer.calls) == (3, [])
    for result in cold, warm:
        assert result.used == [True] * 3
        assert list(map(result.get_tiling, (1, 3, 16))) == [None, FAST_TILING, SLOW_TILING]
        assert result.choices[2]["timings"][0]["plugin_us"] == FASTER


@pytest.mark.parametrize("tiling", [FAST_TILING, WRONG_TILING])
def test_the_self_check_runs_the_start_tiling_that_was_chosen(select, tiling):
    result = select(lambda call: TILING_US[call.tiling], start_tilings=[tiling])
    assert result.get_tiling(3) == tiling
    assert (LINEAR.name in result.check_calls()) == (tiling == WRONG_TILING)


@given(
    matmul_gains=st.lists(st.floats(-3, 9), max_size=4),
    attention_loss=st.floats(0, 12),
    timed_context=st.sampled_from([1024, 4096]),
)
def test_attention_may_lose_at_the_longest_context_what_its_layer_gains(
    matmul_gains, attention_loss, timed_context
):
    layer_count, max_context = 3, 4096

    def create_pair(competitor, batches, kernel_us):
        cases = [Case(1, (), batch) for batch in batches]
        benchmark = SimpleNamespace(competitor=competitor, cases=cases, tokens=TokenRange(1, 1))
        return benchmark, Timing(kernel_us, [VENDOR_US] * len(cases))

    batches = [CheckRequest(128)], [CheckRequest(timed_context)]
    attention = Competitor("attention", 1, max_context=max_context)
    pairs = [create_pair(attention, batches, [FASTER, VENDOR_US + attention_loss])]
    pairs += [create_pair(Competitor("BLAS", 1), [()], [VENDOR_US - x]) for x in matmul_gains]
    competing = CompetingCalls([], [], [layer_count] * len(pairs))
    (_, rejection), *matmuls = decide_range(dict(enumerate(pairs)), competing).values()
    gain = sum(x for x, (_, reason) in zip(matmul_gains, matmuls, strict=True) if not reason)
    loss = (attention_loss - MARGIN * VENDOR_US) * max_context / timed_context
    assume(abs(loss - max(gain, 0)) > 1e-6)
    assert (rejection is None) == (loss < max(gain, 0))


@pytest.mark.parametrize("is_interrupted", [False, True], ids=["time limit", "interrupt"])
def test_a_search_resumes_where_it_ended(select, clock, monkeypatch, is_interrupted):
    def get_microseconds(call):
        if call.tiling == FAST_TILING and call.num_tokens == 1:
            clock.now += 100
        if call.tiling == FAST_TILING and call.num_tokens == 2 and is_interrupted:
            raise KeyboardInterrupt
        return TILING_US[call.tiling]

    monkeypatch.setattr(measurement, "SEARCH_BATCH_SIZE", 1)
    if is_interrupted:
        with pytest.raises(KeyboardInterrupt):
            select(get_microseconds, tiling_search_seconds=1000)
    else:
        assert select(get_microseconds, tiling_search_seconds=50).untried_tilings == 2
    assert select(get_microseconds).used == [True, False, False]
    resumed = select(lambda call: TILING_US[call.tiling], tiling_search_seconds=1000)
    assert (resumed.tried_tilings, resumed.used) == (2, [True] * 3)


def test_a_competitor_can_bind_the_layers_of_the_model(configure, tmp_path):
    def bind_layers(layers, specs):
        arguments = torch.ones(specs["x"].shape), layers["layer"], None
        return [partial(functional.linear, *arguments)], [partial(functional.linear, *arguments)]

    config = configure()
    config.compilation_config.static_forward_context["layer"] = torch.ones(3, WIDTH)
    kernel = Kernel(functional.linear, (2,), competitor=Competitor("BLAS", 2, None, bind_layers))
    timer = FakeTimer(lambda call: SLOWER)
    kernels = KernelSet("cpu", {LINEAR: kernel}, frozenset(), timer=timer)
    calls = CompetingCalls([(LINEAR.name, describe_linear(WIDTH))], [], [1])
    selector = create_session(config, tmp_path, kernels).selector
    assert selector.select_kernels("model", calls, {}, 16).get_endpoints() == set()
    assert [call[:2] for call in timer.calls] == [(1, (3, WIDTH)), (2, (3, WIDTH))]
