"""Query the feature table. Platform modules import this, so it must not ask vLLM for a platform."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from vllm_plugin.features.table import TABLE, Feature, Status, Support
from vllm_plugin.patches.start_errors import UnsupportedError

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class UnsupportedFeatureError(UnsupportedError):
    """A device rejects the features whose `Feature.code` is in `codes`."""

    def __init__(self, message: str, codes: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.codes = codes


def find_used(config: VllmConfig, is_relevant: Callable[[Support], bool]) -> list[Feature]:
    """Return the features that `config` uses, among those whose support `is_relevant`."""
    groups = (features for support, features in TABLE.items() if is_relevant(support))
    return [feature for features in groups for feature in features if feature.is_used(config)]


def find_cuda_fallback(config: VllmConfig) -> Feature | None:
    """Return the first feature for which CUDA needs vLLM's pipeline, or None."""
    return next(iter(find_used(config, lambda support: support.cuda is Status.FALLBACK)), None)


def reject_unsupported(config: VllmConfig, device_name: str) -> None:
    """Raise one UnsupportedFeatureError with a line for each used feature that a device rejects."""
    if used := find_used(config, lambda support: getattr(support, device_name) is Status.REJECTED):
        prefix = f"The {device_name.upper()} device of vllm-splice does not support"
        lines = [f"{prefix} {feature.name}. {feature.get_remedy()}" for feature in used]
        raise UnsupportedFeatureError("\n".join(lines), [feature.code for feature in used])
