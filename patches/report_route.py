"""Serve the compile report from vLLM's API server, for `vllm-splice explain --url`.

Why: vLLM loads an endpoint plugin only if `VLLM_PLUGINS` names it, and setting that variable
disables every plugin that it does not name. So the read-only route is appended to the loaded list.
Delete when: a platform can supply endpoint plugins.
"""

from __future__ import annotations

import asyncio
import functools
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm_plugin.patches import wrap_function

if TYPE_CHECKING:  # The CLI imports this module, and must not import vLLM.
    from fastapi import FastAPI
    from vllm.config import ModelConfig
    from vllm.v1.engine.async_llm import AsyncLLM

# vLLM checks the API key only under /v1 and a few other prefixes.
REPORT_ROUTE = "/v1/splice/report"


def describe_engine(name: str, model: ModelConfig, reports: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the JSON object that the route serves and `explain --json` prints."""
    return {
        "model": name,
        "architectures": model.hf_config.architectures or [],
        "dtype": str(model.dtype).removeprefix("torch."),
        "reports": reports,
    }


def read_generated_code(report: dict[str, Any]) -> dict[str, str]:
    """Return the text of each generated file that `report` lists and that still exists, by path."""
    paths = dict.fromkeys(path for entry in report["ranges"] for path in entry["code"])
    return {path: Path(path).read_text() for path in paths if Path(path).exists()}


class ReportEndpoint:
    """The route of the compile report, as an implementation of vLLM's `EndpointPlugin`."""

    name = "splice"
    required_tasks = None
    _engine: AsyncLLM | None = None

    def attach_router(self, app: FastAPI) -> None:
        """Add the route to `app`."""
        app.get(REPORT_ROUTE, response_model=None)(self.get_compile_report)

    async def init_state(self, engine_client: AsyncLLM | None, state: object, args: object) -> None:
        """Keep `engine_client`, which is None in a render server."""
        self._engine = engine_client

    async def get_compile_report(self, code: bool = False) -> dict[str, Any]:
        """Return each worker's compile report, and with `code` the first one's generated files."""
        from fastapi import HTTPException
        from vllm.platforms import current_platform

        if self._engine is None:
            raise HTTPException(501, "This server has no engine, so it has no compile report.")
        config = self._engine.vllm_config
        if (worker_class := config.parallel_config.worker_cls) != current_platform.splice_worker:
            raise HTTPException(501, f"There is no compile report with worker_cls={worker_class}.")
        client, model = self._engine.engine_core, config.model_config
        reports_by_engine = await client.call_utility_all_async("collective_rpc", "compile_report")
        reports = [report for engine_reports in reports_by_engine for report in engine_reports]
        description = describe_engine(model.served_model_name, model, reports)
        if code:
            description["code"] = await asyncio.to_thread(read_generated_code, reports[0])
        return description


@functools.cache
def apply_patch() -> None:
    """Append `ReportEndpoint` to the endpoint plugins that vLLM loads."""
    from vllm import plugins

    @wrap_function(plugins, "load_endpoint_plugins")
    def load_endpoint_plugins(*args: Any, **kwargs: Any) -> list[Any]:
        return [*load_endpoint_plugins.__wrapped__(*args, **kwargs), ReportEndpoint()]
