"""Load `vllm serve` with the request generator, the client and the statistics of `vllm bench`.

It calls the parts of `vllm.benchmarks.serve.benchmark` instead of that function, which reports no
TTFT or ITL without a tokenizer, and sends loopback requests to the environment's proxy.
"""

import asyncio
import json
import math
import random
import secrets
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import aiohttp
import numpy as np
from vllm.benchmarks.datasets import SampleRequest
from vllm.benchmarks.lib import endpoint_request_func as client
from vllm.benchmarks.serve import calculate_metrics, get_request

from vllm_plugin.cli.bench import metrics
from vllm_plugin.cli.bench.agreement import NUM_LOGPROBS, Logprobs
from vllm_plugin.cli.bench.server import LOOPBACK_OPENER, run_server
from vllm_plugin.cli.bench.workload import GREEDY, Prompts, Workload


@dataclass
class ServerEngine:
    """An `Engine` that sends requests to the completions endpoint at `url`."""

    url: str
    headers: dict[str, str]
    sampling: dict[str, Any]

    def generate(self, prompts: Prompts, num_tokens: int) -> object:
        """Stream one request for each prompt, all at once."""
        requests = [SampleRequest(prompt, len(prompt), num_tokens) for prompt in prompts]
        return asyncio.run(self._stream_all(requests, rate=math.inf))

    def complete(self, prompt: list[int], num_tokens: int) -> list[int]:
        """Return the greedy tokens after `prompt`."""
        return self._post(prompt=prompt, max_tokens=num_tokens, return_token_ids=True)["token_ids"]

    def score(self, prompt: list[int]) -> Logprobs:
        """Return the prompt logprobs, from a request for one token."""
        choice = self._post(prompt=prompt, max_tokens=1, prompt_logprobs=NUM_LOGPROBS)
        return [{int(i): row[i]["logprob"] for i in row} for row in choice["prompt_logprobs"][1:]]

    def measure_poisson_load(self, workload: Workload) -> metrics.Metrics:
        """Return the latency percentiles of requests with random lengths and arrival times.

        The arrival times are the same for every variant. The caller seeds the requests.
        """
        np.random.seed(0)  # `get_request` draws the arrival times from NumPy's global generator.
        requests = []
        for _ in range(workload.requests):
            (prompt,) = workload.sample_prompts(1, random.randint(1, 2 * workload.prompt_tokens))
            output_len = random.randint(2, 2 * workload.new_tokens)
            requests.append(SampleRequest(prompt, len(prompt), output_len))
        outputs = asyncio.run(self._stream_all(requests, workload.rate))
        stats, _ = calculate_metrics(
            requests,
            outputs,
            dur_s=1,  # Affects only the throughputs, which are not used.
            tokenizer=None,
            selected_percentiles=[50, 99],
            goodput_config_dict={},
        )
        percentiles = {
            metrics.TTFT_PERCENTILE: stats.percentiles_ttft_ms,
            metrics.ITL_PERCENTILE: stats.percentiles_itl_ms,
            metrics.TPOT_PERCENTILE: stats.percentiles_tpot_ms,
        }
        return {kind.bind(p): float(ms) for kind, rows in percentiles.items() for p, ms in rows}

    def _post(self, **fields: Any) -> dict[str, Any]:
        """Return the only choice of a greedy request that does not stream."""
        body = json.dumps(GREEDY | fields).encode()
        with LOOPBACK_OPENER.open(urllib.request.Request(self.url, body, self.headers)) as response:
            return json.load(response)["choices"][0]

    async def _stream_all(self, requests: list[SampleRequest], rate: float) -> list[Any]:
        """Send `requests` as a Poisson process of `rate` per second, and return their timings."""
        connector, timeout = aiohttp.TCPConnector(limit=0), client.AIOHTTP_TIMEOUT
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
            arrivals = get_request(requests, rate)
            tasks = [asyncio.create_task(self._stream(r, session)) async for r, _ in arrivals]
            return await asyncio.gather(*tasks)

    async def _stream(self, request: SampleRequest, session: aiohttp.ClientSession) -> Any:
        """Return the `RequestFuncOutput` of `request`. Raise RuntimeError if it is incomplete."""
        request_input = client.RequestFuncInput(
            prompt=request.prompt,
            api_url=self.url,
            prompt_len=request.prompt_len,
            output_len=request.expected_output_len,
            model=None,
            extra_headers=self.headers,
            # vLLM's client would override the model's default penalty with 1.
            extra_body=self.sampling | {"repetition_penalty": None},
        )
        output = await client.async_request_openai_completions(request_input, session)
        if not output.success or output.output_tokens != request.expected_output_len:
            raise RuntimeError(f"Incomplete response: {output.output_tokens=}, {output.error=}")
        return output


@contextmanager
def run_server_engine(flags: list[str], sampling: dict[str, Any]) -> Iterator[ServerEngine]:
    """Run `vllm serve` with `flags` and a random API key, which replaces any key in `flags`."""
    key = secrets.token_hex()
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
    with run_server([*flags, "--api-key", key]) as (url, _):
        yield ServerEngine(f"{url}/v1/completions", headers, sampling)
