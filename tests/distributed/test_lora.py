"""LoRA through `vllm serve` on two tensor-parallel CPU ranks, with its endpoints for adapters."""

import httpx
import pytest
import torch

from tests.support.engines import create_prompts
from tests.support.lora import compute_peft_logprobs, save_adapters, save_damaged_adapter
from tests.support.servers import fetch_compile_report, run_small_server

FLAGS = ["--enable-lora", "--enable-lora-embedding-modules", "--max-loras=1"]
FLAGS += ["--tensor-parallel-size=2", "--served-model-name=base"]
FLAGS += ["--compilation-config", '{"cudagraph_capture_sizes": [1]}']


@pytest.mark.slow
def test_a_server_loads_evicts_and_unloads_adapters(model, tmp_path, monkeypatch):
    # With one KV head, both ranks have a copy of K and V.
    directory, (prompt,) = model("qwen3", num_key_value_heads=1), create_prompts(9)
    adapters = save_adapters(directory, tmp_path)
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
    with (
        run_small_server(directory, *FLAGS, log=tmp_path / "log") as server,
        httpx.Client(base_url=f"{server.url}/v1", timeout=120) as http,
    ):

        def load_adapter(name, path):
            return http.post("/load_lora_adapter", json={"lora_name": name, "lora_path": str(path)})

        def request_completion(name):
            body = {"model": name, "prompt": prompt, "max_tokens": 4, "temperature": 0}
            body |= {"ignore_eos": True, "return_token_ids": True, "logprobs": 0}
            return http.post("/completions", json=body)

        def assert_matches_peft(name):
            (choice,) = request_completion(name).raise_for_status().json()["choices"]
            tokens = choice["token_ids"]
            expected = compute_peft_logprobs(directory, adapters.get(name), prompt + tokens[:-1])
            actual = torch.tensor(choice["logprobs"]["token_logprobs"])
            torch.testing.assert_close(actual, expected[-4:].amax(1), rtol=0, atol=5e-3)

        for name, adapter in adapters.items():
            load_adapter(name, adapter.lora_path).raise_for_status()
        for damage in "nan", "truncated weights", "narrow tensor":
            expected_text = save_damaged_adapter(adapters["linear"], tmp_path / damage, damage)
            response = load_adapter("damaged", tmp_path / damage)
            assert response.is_error and expected_text in response.text
        for name in *adapters, "base":
            assert_matches_peft(name)

        # The only slot has another adapter, so this one is read again during a step.
        (tmp_path / "partial" / "adapter_model.safetensors").write_bytes(b"damaged")
        response = request_completion("partial")
        assert response.status_code == 400 and "adapter_model.safetensors" in response.text

        http.post("/unload_lora_adapter", json={"lora_name": "partial"}).raise_for_status()
        assert request_completion("partial").status_code == 404
        assert_matches_peft("linear")
        report = fetch_compile_report(server.url)
    assert report["built_after_ready"] == {} and report["steps"]["whole"] >= 15
