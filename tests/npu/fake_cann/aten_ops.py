"""Replace torch_npu's aten kernels with torch's CPU kernels."""

import functools

import torch

from tests.npu.fake_cann import ai_cpu, kernels, native, streams
from tests.npu.fake_cann.kernels import Kernel, Operands

# These compute nothing, or only launch the copies and casts that driver.py executes.
NOT_REPLACED = """
    _copy_from _copy_from_and_resize _fused_sdp_choice _pin_memory _reshape_alias _to_copy
    as_strided as_strided_ clone contiguous copy_ empty empty_like empty_strided
    flatten_dense_tensors is_pinned is_set_to new_empty_strided resize_ resize_as_ set_ squeeze
    unfold unsqueeze view view_as_complex view_as_real
"""
# The host needs the values to know the result or its shape.
SYNCHRONISING = """
    _local_scalar_dense _unique _unique2 bincount equal masked_select nonzero unique_consecutive
    unique_dim
"""
INDEXING = "_index_put_impl_ index index_put index_put_"
MATMULS = "addmm baddbmm bmm matmul mm"
HALF_DTYPES = (torch.bfloat16, torch.float16)


def register_kernels():
    """Replace each aten kernel of torch_npu that has a CPU implementation."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    on_cpu = "CPU", "CompositeExplicitAutograd", "CompositeImplicitAutograd"
    on_cpu += ("CompositeExplicitAutogradNonFunctional",)
    classes = {
        **dict.fromkeys(NOT_REPLACED.split()),
        **dict.fromkeys(SYNCHRONISING.split(), Synchronising),
        **dict.fromkeys(INDEXING.split(), Indexing),
        **dict.fromkeys(MATMULS.split(), Matmul),
        "zeros": Zeros,
        "one_hot": OneHot,
        "repeat_interleave": RepeatInterleave,
    }
    with kernels.ignore_override_warning():
        for name in torch._C._dispatch_get_registrations_for_dispatch_key(kernels.KEY.name):
            if name.startswith("aten::") and any(has_kernel(name, key) for key in on_cpu):
                kernel = classes.get(name.removeprefix("aten::").partition(".")[0], AtenKernel)
                if name == "aten::where":  # This overload is `nonzero`.
                    kernel = Synchronising
                if kernel:
                    kernel(name)
        for name in "aten::mm.dtype", "aten::bmm.dtype":
            WideningMatmul(name)
        # torch_npu launches these directly from the autograd key.
        for name in "one_hot", "scaled_dot_product_attention":
            kernels.get_library("aten").impl(
                name, torch.library.fallthrough_kernel, "AutogradPrivateUse1"
            )


class AtenKernel(Kernel):
    """Computes an aten op with its CPU kernel."""

    @functools.cached_property
    def is_inplace(self):
        """Whether every result aliases an argument."""
        return all(result.alias_info for result in self.op._schema.returns)

    @functools.cached_property
    def is_random(self):
        """Whether the op takes a generator."""
        return any(argument.name == "generator" for argument in self.op._schema.arguments)

    def compute(self, *args, **kwargs):
        """Return the op's result for CPU tensors."""
        return self.op._op(*args, **kwargs)

    def bind(self, args, kwargs, result, operands):
        if "device" in kwargs:
            kwargs |= {"device": torch.device("cpu"), "pin_memory": None}
        if self.is_random:
            kwargs = kwargs | {"generator": _make_cpu_generator(kwargs.get("generator"), operands)}
        is_on_ai_cpu = ai_cpu.runs_on_ai_cpu(self.name, args, kwargs, result)

        def run_task():
            if is_on_ai_cpu:
                streams.record_activity("ai_cpu_launches", self.name)
            value = self.compute(*args, **kwargs)
            if not self.is_inplace:
                _store_result(result, value)

        return run_task

    def call_synchronously(self, args, kwargs, cause):
        """Synchronise, then compute eagerly, for an op whose real kernel reads device values."""
        operands = Operands(self.name)
        kwargs = dict(kwargs)
        out = kwargs.pop("out", None)
        args, kwargs = operands.to_host(args), operands.kwargs_to_host(kwargs)
        operands.get_stream().synchronize(cause)
        op = self.op if out is None else self.op.overloadpacket
        result = op(*args, **kwargs)
        if self.name != "aten::_local_scalar_dense":
            streams.record_activity("host_calls", self.name)
            streams.record_activity("launches", self.name)

        def to_device(value):
            if not isinstance(value, torch.Tensor):
                return value
            if out is None:
                tensor = torch.empty(
                    value.shape, dtype=value.dtype, device=f"npu:{operands.device}"
                )
            else:
                tensor = out.resize_(value.shape)
            native.make_cpu_alias(tensor).copy_(value)
            return tensor

        if type(result) in (tuple, list):
            return type(result)(map(to_device, result))
        return to_device(result)


class Synchronising(AtenKernel):
    """An op that always synchronises the host."""

    def call(self, args, kwargs):
        is_item = self.name == "aten::_local_scalar_dense"
        return self.call_synchronously(args, kwargs, ".item()" if is_item else self.name)


class OneHot(AtenKernel):
    """`one_hot`, which synchronises without `num_classes`."""

    def call(self, args, kwargs):
        if len(args) < 2 or args[1] < 0:
            return self.call_synchronously(args, kwargs, "one_hot without num_classes")
        return super().call(args, kwargs)


class RepeatInterleave(AtenKernel):
    """`repeat_interleave`, which synchronises for tensor repeats without `output_size`."""

    def call(self, args, kwargs):
        if kwargs.get("output_size") is None and not self.name.endswith(".self_int"):
            return self.call_synchronously(args, kwargs, "repeat_interleave without output_size")
        return super().call(args, kwargs)


class Indexing(AtenKernel):
    """An indexing op, which synchronises for a boolean mask."""

    def call(self, args, kwargs):
        tensor, indices, *rest = args
        if not tensor.is_cpu:
            indices = [i.to(tensor.device) if i is not None and i.is_cpu else i for i in indices]
        args = tensor, indices, *rest
        if not any(i is not None and i.dtype in (torch.bool, torch.uint8) for i in indices):
            return super().call(args, kwargs)
        result = self.call_synchronously(args, kwargs, "boolean-mask indexing")
        return tensor if self.is_inplace else result


class Matmul(AtenKernel):
    """Computes 16-bit matmuls in float32, which is far faster on many CPUs.

    CANN first copies an operand that is neither contiguous nor transposed, which is a launch.
    """

    def compute(self, *args, **kwargs):
        for tensor in args[-2:]:
            if not (tensor.is_contiguous() or (tensor.dim() > 1 and tensor.mT.is_contiguous())):
                streams.record_activity("launches", "implicit copy")
        if "out" in kwargs or args[0].dtype not in HALF_DTYPES or len({a.dtype for a in args}) > 1:
            return super().compute(*args, **kwargs)
        return super().compute(*(tensor.float() for tensor in args), **kwargs)


class WideningMatmul(AtenKernel):
    """The overloads with `out_dtype`, which torch lacks on the CPU."""

    def compute(self, left, right, out_dtype):
        return left.float() @ right.float()


class Zeros(AtenKernel):
    """Zeroes the result in place, to avoid a temporary as large as a KV cache."""

    def bind(self, args, kwargs, result, operands):
        return result.zero_


def _store_result(target, value):
    if isinstance(target, list):
        for pair in zip(target, value, strict=True):
            _store_result(*pair)
    elif target is not None and value is not None:
        target.copy_(value if value.shape == target.shape else value.reshape(target.shape))


def _make_cpu_generator(generator, operands):
    """Return a CPU generator seeded from the device generator's seed and current offset."""
    generator = generator or torch.npu.default_generators[operands.device]
    capture = operands.get_stream().capture
    # The offset cannot be read in a capture. Replays continue one CPU generator instead.
    position = (capture.handle, len(capture.steps)) if capture else generator.get_offset()
    return torch.Generator().manual_seed(hash((generator.initial_seed(), position)))
