"""No sampling parameter stops the engine: a request is served, or rejected with the limit named."""

import math
import shutil

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import GenerationConfig
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

from tests.support.engines import DEFAULT_OPTIONS, open_engine
from tests.support.servers import run_small_server
from vllm_plugin.patches.request_limits import check_sampling_params

VOCAB_SIZE = 2048
EOS_IDS = [1, 2, 3]
PROMPT = [5, 6, 7]
INT32_MAX, INT64_MAX = 2**31 - 1, 2**63 - 1
MAX_COUNT = INT32_MAX - DEFAULT_OPTIONS["max_model_len"]


def list_ids(count):
    """Return `count` token ids, none of which is an EOS id."""
    return list(range(10, 10 + count))


# By a pattern of the parameter and its limit: a function from a value to the sampling options, and
# the largest valid value.
LIMITS = {
    "logit_bias.* 1025 .* 1024": (
        lambda count: {"logit_bias": dict.fromkeys(list_ids(count), 1.0)},
        1024,
    ),
    "allowed_token_ids.* 1025 .* 1024": (
        lambda count: {"allowed_token_ids": list_ids(count)},
        1024,
    ),
    "^stop_token_ids.* 129 .* 128": (
        lambda count: {"stop_token_ids": list_ids(count)},
        128 - len(EOS_IDS),
    ),
    "min_tokens.*stop_token_ids.* 129 .* 128": (
        lambda count: {"stop_token_ids": list_ids(count), "min_tokens": 1, "ignore_eos": True},
        128 - len(EOS_IDS),
    ),
    f"max_tokens .* {MAX_COUNT}": (
        lambda count: {"max_tokens": count, "allowed_token_ids": EOS_IDS},
        MAX_COUNT,
    ),
    f"seed .* {INT64_MAX - 1}": (
        lambda seed: {"seed": seed, "n": 2},
        INT64_MAX - 1,
    ),
    f"^logprobs .* {VOCAB_SIZE}": (
        lambda count: {"logprobs": count},
        VOCAB_SIZE,
    ),
    f"prompt_logprobs .* {VOCAB_SIZE}": (
        lambda count: {"prompt_logprobs": count},
        VOCAB_SIZE,
    ),
}

EXTREMES = st.sampled_from([0, 1, 2.0, 2049, 2**31, INT64_MAX, 2**63, 2**64, -(2**63) - 1])
ID_LISTS = st.sampled_from([1, 125, 126, 128, 1024, 1025]).map(list_ids) | st.just([4.0])
BIASES = st.sampled_from([1.0, 1e39, math.inf, -math.inf, math.nan])
PARAMETERS = {
    **dict.fromkeys(["seed", "top_k", "logprobs", "prompt_logprobs"], EXTREMES),
    **dict.fromkeys(["allowed_token_ids", "stop_token_ids", "logprob_token_ids"], ID_LISTS),
    "logit_bias": st.builds(dict.fromkeys, ID_LISTS, BIASES),
    "max_tokens": st.sampled_from([1, 2.0, 3, 2**31, 2**64]),
    "min_tokens": st.sampled_from([1, 1.0, 2]),
    "n": st.just(2),
    "ignore_eos": st.sampled_from([True, 1]),
    "repetition_penalty": st.sampled_from([1e-50, 1e39]),
    "top_p": st.sampled_from([1e-50, 0.5]),
    "min_p": st.just(1.0),
}
OPTIONS = st.lists(
    st.one_of(*(st.tuples(st.just(name), values) for name, values in PARAMETERS.items())),
    min_size=1,
    max_size=4,
).map(dict)


@pytest.fixture(scope="module")
def model_directory(model, tmp_path_factory):
    """Return a model with several EOS ids, which vLLM adds to each request's stop tokens."""
    directory = tmp_path_factory.mktemp("limits") / "model"
    shutil.copytree(model("qwen3", vocab_size=VOCAB_SIZE, num_hidden_layers=1), directory)
    GenerationConfig(eos_token_id=EOS_IDS).save_pretrained(directory)
    return str(directory)


def generate_tokens(llm, params):
    """Return the token ids that `llm` generates for `PROMPT`."""
    (output,) = llm.generate({"prompt_token_ids": PROMPT}, params, use_tqdm=False)
    return output.outputs[0].token_ids


def create_params(options):
    """Return sampling parameters for two tokens, overridden by `options`."""
    return SamplingParams(**({"max_tokens": 2} | options))


class TestInProcess:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, model_directory):
        """Yield an engine whose `max_logprobs` exceeds the vocabulary size."""
        with open_engine(model_directory, max_logprobs=10**6) as llm:
            yield llm

    @pytest.mark.parametrize("pattern", LIMITS)
    def test_a_limit_is_exact(self, llm, pattern):
        get_options, max_value = LIMITS[pattern]
        with pytest.raises(VLLMValidationError, match=pattern):
            generate_tokens(llm, create_params(get_options(max_value + 1)))
        assert generate_tokens(llm, create_params(get_options(max_value)))

    def test_a_field_assigned_after_construction_is_checked(self, llm):
        params = create_params({})
        params.temperature = -1
        with pytest.raises(VLLMValidationError, match="temperature"):
            generate_tokens(llm, params)

    def test_a_value_of_the_wrong_type_is_named(self, llm):
        with pytest.raises(VLLMValidationError, match=r"Expected `float`, got `str`.*logit_bias"):
            generate_tokens(llm, create_params({"logit_bias": {4: "1"}}))

    def test_a_bad_word_outside_the_models_vocabulary_is_rejected(self, llm):
        params = create_params({"_bad_words_token_ids": [[4], [4, VOCAB_SIZE]]})
        with pytest.raises(VLLMValidationError, match=rf"bad_words .* \[{VOCAB_SIZE}\]"):
            check_sampling_params(params, llm.model_config)

    @pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, for a float32 overflow.
    @settings(max_examples=400)
    @given(options=OPTIONS)
    def test_a_request_is_served_or_rejected(self, llm, options):
        processor = llm.llm_engine.input_processor
        try:
            params = create_params(options)
            prompt = {"type": "token", "prompt_token_ids": PROMPT}
            request = processor.process_inputs("0", prompt, params, ("generate",))
        except VLLMValidationError:
            return
        # An engine in its own process decodes the request, and cannot report a decoding error.
        MsgpackDecoder(SamplingParams).decode(MsgpackEncoder().encode(request.sampling_params))
        (token_id, *_) = generate_tokens(llm, params)
        assert 0 <= token_id < VOCAB_SIZE


@pytest.mark.slow
def test_a_server_returns_400_and_serves_the_next_request(model_directory, tmp_path):
    oversized = {
        "logit_bias": {"logit_bias": dict.fromkeys(list_ids(1025), 1)},
        "allowed_token_ids": {"allowed_token_ids": list_ids(1025)},
        "stop_token_ids": {"stop_token_ids": list_ids(128)},
        "min_tokens": {"stop_token_ids": list_ids(128), "min_tokens": 1, "ignore_eos": True},
        "seed": {"seed": INT64_MAX, "n": 2},
    }
    with run_small_server(model_directory, "--enforce-eager", log=tmp_path / "log") as server:

        def post_completion(options):
            body = {"prompt": PROMPT, "max_tokens": 2} | options
            return httpx.post(f"{server.url}/v1/completions", json=body, timeout=60)

        for parameter, options in oversized.items():
            response = post_completion(options)
            assert response.status_code == 400
            assert parameter in response.json()["error"]["message"]
        assert "1024" in post_completion(oversized["logit_bias"] | {"stream": True}).text
        assert post_completion({}).status_code == 200
