"""Start one engine in its own process, generate, and print the compile report as JSON.

Usage: `python -m tests.engine.start_once MODEL_DIRECTORY OPTIONS_JSON`
"""

import json
import sys

from vllm import LLM, SamplingParams

if __name__ == "__main__":
    llm = LLM(sys.argv[1], **json.loads(sys.argv[2]))
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    (output,) = llm.generate({"prompt_token_ids": list(range(2, 42))}, params, use_tqdm=False)
    (report,) = llm.collective_rpc("compile_report")
    num_blocks = llm.llm_engine.vllm_config.cache_config.num_gpu_blocks
    print(
        json.dumps(report | {"tokens": list(output.outputs[0].token_ids), "num_blocks": num_blocks})
    )
