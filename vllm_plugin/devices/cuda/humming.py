"""Define Humming's matmul op before the trace cache looks it up."""

from torch import nn


def load_humming_launcher(model: nn.Module) -> None:
    """Load Humming's library if a layer of `model` uses it, as the first trace or call would.

    A cached trace with an op that is not defined yet is a miss.
    """
    if any(hasattr(layer, "weight_schema") for layer in model.modules()):
        from humming.ops.utils import init_humming_launcher

        init_humming_launcher()
