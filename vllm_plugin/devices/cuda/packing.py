"""Choose the weights that get a packed copy, and keep those copies equal to their originals."""

import torch
from torch import Tensor, nn
from vllm.compilation.wrapper import TorchCompileWithNoGuardsWrapper
from vllm.config import VllmConfig
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.v1.worker.gpu_worker import Worker

from vllm_plugin.config import get_resolved_settings
from vllm_plugin.devices.cuda.kernels import matmul, packed_weights
from vllm_plugin.devices.cuda.kernels.packed_weights import PackedWeight, get_key, packed_copies
from vllm_plugin.log import logger
from vllm_plugin.report import PackingReport

# A smaller weight arrives while the previous kernel runs, so fewer bytes save no time.
MIN_WEIGHT_BYTES = 16 << 20
# An exception costs a second load. Normally distributed weights have about 0.1%.
MAX_EXCEPTION_FRACTION = 0.005


def list_packable_layers(model: nn.Module) -> list[LinearBase]:
    """Return the large bfloat16 linear layers of the compiled parts of `model`."""
    layers = dict.fromkeys(
        layer
        for module in model.modules()
        if isinstance(module, TorchCompileWithNoGuardsWrapper) and not module.do_not_compile
        for layer in module.modules()
        if isinstance(layer, LinearBase) and type(layer.quant_method) is UnquantizedLinearMethod
    )
    return [layer for layer in layers if _is_packable(layer.weight)]


def _is_packable(weight: Tensor) -> bool:
    return (
        weight.dtype == torch.bfloat16
        and weight.nbytes >= MIN_WEIGHT_BYTES
        and weight.is_contiguous()
        and weight.size(1) % packed_weights.GROUP_SIZE.value == weight.data_ptr() % 16 == 0
    )


def get_disabled_reason(config: VllmConfig, model: nn.Module) -> str | None:
    """Return why no weight of `model` gets a copy, or None."""
    if not get_resolved_settings(config).pack_weights:
        return "splice.pack_weights is not set"
    if config.model_config.enable_sleep_mode:
        return "sleep mode would not free the copies"
    return None if list_packable_layers(model) else "no compiled layer has a large bfloat16 weight"


class PackedLayers:
    """The packed copies of one worker's layers. The matmul finds them in `packed_copies`."""

    def __init__(self) -> None:
        self._copies: dict[LinearBase, PackedWeight] = {}
        self._keys: list[tuple[int, torch.Size]] = []

    @torch.inference_mode()
    def pack_model(self, worker: Worker) -> PackingReport:
        """Pack the weights of the model of `worker`, if its settings allow."""
        if reason := get_disabled_reason(worker.vllm_config, model := worker.get_model()):
            return PackingReport(disabled_reason=reason)
        for layer in list_packable_layers(model):
            copy = packed_weights.allocate_copy(layer.weight)
            packed_weights.pack_into(layer.weight, copy)
            exceptions = copy.words[:, 0] == packed_weights.EXCEPTION.value
            if exceptions.count_nonzero() <= MAX_EXCEPTION_FRACTION * exceptions.numel():
                self._copies[layer] = copy
        if shape := self._find_mismatch():
            reason = f"the product with a packed {shape} weight failed its self-check"
            logger.warning("vllm-splice does not pack weights, because %s.", reason)
            self._copies.clear()
            return PackingReport(disabled_reason=reason)
        self._register_copies()
        num_bytes = sum(tensor.nbytes for copy in self._copies.values() for tensor in copy)
        worker.model_runner.model_memory_usage += num_bytes
        reason = None if self._copies else "too many weights are far below their row's largest"
        return PackingReport(len(self._copies), num_bytes, reason)

    def refresh_copies(self) -> None:
        """Pack each weight again. The copies keep their addresses, which graphs have captured."""
        for layer, copy in self._copies.items():
            packed_weights.pack_into(layer.weight, copy)
        self._register_copies()

    def release_copies(self) -> None:
        """Free the copies."""
        self._copies.clear()
        self._register_copies()

    def _register_copies(self) -> None:
        for key in self._keys:
            packed_copies.pop(key, None)
        self._keys = [get_key(layer.weight) for layer in self._copies]
        packed_copies.update(zip(self._keys, self._copies.values(), strict=True))

    def _find_mismatch(self) -> list[int] | None:
        """Return a shape whose product differs in any bit with a packed copy, or None."""
        by_shape = {x.weight.shape: (x.weight, copy) for x, copy in self._copies.items()}
        for shape, (weight, copy) in by_shape.items():
            x = torch.randn(1, shape[1], generator=torch.Generator().manual_seed(0)).to(weight)
            call = matmul.describe_linear(x, weight, None)
            expected = matmul.run_matmul(call)
            packed_copies[get_key(weight)] = copy
            try:
                actual = matmul.run_matmul(call)
            finally:
                del packed_copies[get_key(weight)]
            if not torch.equal(actual.view(torch.int16), expected.view(torch.int16)):
                return list(shape)
        return None
