"""The engine configurations that the benchmark compares: the plugin's and the baselines."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Variant:
    """The changes to the user's flags and environment that select one configuration.

    Attributes:
        compilation_config: Merged into `--compilation-config`.
        settings: Merged into the `splice` section of `--additional-config`.
        env: The environment variables of the engine's process.
        requires_cuda: Whether it can only start on an NVIDIA GPU.
        disables_all_rules: Whether to disable every rule. Only a subprocess can list the rules.
        uses_transformers: Whether Transformers generates the tokens instead of vLLM.
    """

    compilation_config: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    requires_cuda: bool = False
    disables_all_rules: bool = False
    uses_transformers: bool = False


_NO_PLUGINS = {"VLLM_PLUGINS": ""}
_BREAKABLE_GRAPHS = {"VLLM_USE_BREAKABLE_CUDAGRAPH": "1"}
PLUGIN = "splice"
VARIANTS = {
    PLUGIN: Variant(),
    "plain": Variant({"cudagraph_mode": "NONE"}, disables_all_rules=True),
    "ordinary-steps": Variant(settings={"whole_steps": False}),
    "single-steps": Variant(settings={"in_flight_ms": 0}),
    "inductor": Variant({"backend": "inductor"}),
    "stock": Variant(env=_NO_PLUGINS, requires_cuda=True),
    "stock-full": Variant({"cudagraph_mode": "FULL"}, env=_NO_PLUGINS, requires_cuda=True),
    "stock-breakable": Variant(env=_NO_PLUGINS | _BREAKABLE_GRAPHS, requires_cuda=True),
    "transformers": Variant(uses_transformers=True),
}
