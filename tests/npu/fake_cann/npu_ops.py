"""Replace torch_npu's `npu::` kernels with those of `reference`.

Any other `npu::` op reaches a CANN kernel outside a dry run, which raises.
"""

import functools

import torch

from tests.npu.fake_cann import hccl, kernels, native
from tests.npu.fake_cann.kernels import Kernel

ATTENTION = "npu_fused_infer_attention_score"


def register_kernels():
    """Replace the kernel of each op that has a reference."""
    from tests.npu.fake_cann.reference import KERNELS

    classes = {f"{ATTENTION}.out": Attention, "npu_mm_all_reduce_base": MatmulAllReduce}
    classes["npu_mm_reduce_scatter_base"] = MatmulReduceScatter
    with kernels.ignore_override_warning():
        for name, reference in KERNELS.items():
            classes.get(name, ReferenceKernel)(f"npu::{name}").reference = reference
        Unpermute("npu::_npu_moe_token_unpermute").reference = KERNELS["npu_moe_token_unpermute"]
        FormatCast("npu::_npu_format_cast")
        AttentionWorkspace(f"npu::_{ATTENTION}_get_max_workspace")


class ReferenceKernel(Kernel):
    """Computes an `npu::` op with its function in `reference.KERNELS`."""

    reference = None

    @functools.cached_property
    def defaults(self):
        """The default value of each schema argument, by name."""
        return {argument.name: argument.default_value for argument in self.op._schema.arguments}

    def bind(self, args, kwargs, result, operands):
        arguments = self.defaults | dict(zip(self.defaults, args, strict=False)) | kwargs
        self.check_arguments(arguments)
        return lambda: self.run(arguments, result)

    def check_arguments(self, arguments):
        """Raise if CANN would reject `arguments` at the launch."""

    def run(self, arguments, result):
        """Compute the reference for `arguments` into `result`."""
        self.store_result(result, self.reference(**arguments))

    def store_result(self, target, value):
        """Copy `value` into `target`, or poison `target` if the op leaves it undefined."""
        if isinstance(target, list):
            for pair in zip(target, value, strict=True):
                self.store_result(*pair)
        elif target is None:
            return
        elif value is None:
            native.poison_tensor(target)
        elif (value.shape, value.dtype) != (target.shape, target.dtype):
            raise RuntimeError(
                f"The reference for {self.name} gives {value.dtype} {list(value.shape)} where "
                f"torch_npu allocates {target.dtype} {list(target.shape)}"
            )
        else:
            target.copy_(value)


class MatmulAllReduce(ReferenceKernel):
    """A matmul whose result is summed over the ranks of `hcom`."""

    collective = True

    def check_arguments(self, arguments):
        hccl.find_communicator(arguments["hcom"])

    def run(self, arguments, result):
        super().run(arguments, result)
        result.copy_(hccl.find_communicator(arguments["hcom"]).reduce(self.name, result))


class MatmulReduceScatter(MatmulAllReduce):
    """A matmul of whose summed rows each rank of `hcom` gets one part."""

    def run(self, arguments, result):
        group = hccl.find_communicator(arguments["hcom"])
        total = group.reduce(self.name, self.reference(**arguments))
        self.store_result(result, total.chunk(group.size)[group.rank])


class Unpermute(ReferenceKernel):
    """What npu_moe_token_unpermute calls under autograd. Its second result is for the backward."""

    def run(self, arguments, result):
        super().run(arguments, result[0])


class FormatCast(Kernel):
    """A cast to or from NZ. torch_npu records the format, but the elements stay in their order."""

    def dry_run(self, args, kwargs):
        # torch_npu's own kernel asks CANN for the size of the result.
        tensor, npu_format = args
        if not tensor.is_contiguous() or tensor.nbytes != tensor.untyped_storage().nbytes():
            raise ValueError(f"{self.name} is modelled only for a tensor that is its whole storage")
        options = {"dtype": tensor.dtype, "device": tensor.device, "acl_format": npu_format}
        return torch.ops.npu.empty_with_format(tensor.shape, **options)

    def bind(self, args, kwargs, result, operands):
        return lambda: result.copy_(args[0])


class Attention(ReferenceKernel):
    """Attention that checks the size of its workspace and overwrites it."""

    def check_arguments(self, arguments):
        workspace, needed = arguments["workspace"], _get_workspace_bytes(arguments["query"])
        if workspace is not None and workspace.nbytes < needed:
            raise ValueError(f"The workspace has {workspace.nbytes} bytes and needs {needed}")

    def run(self, arguments, result):
        # Before and after, to detect a workspace that overlaps an input or a result.
        self.overwrite_workspace(arguments["workspace"])
        super().run(arguments, result)
        self.overwrite_workspace(arguments["workspace"])

    @staticmethod
    def overwrite_workspace(workspace):
        """Fill `workspace`, if there is one, with 0xFF bytes."""
        if workspace is not None:
            workspace.view(torch.uint8).fill_(0xFF)


class AttentionWorkspace(Kernel):
    """The op that allocates attention's largest workspace."""

    def call(self, args, kwargs):
        empty = self.dry_run(args, kwargs)
        return empty.new_empty(_get_workspace_bytes(args[0]) // empty.itemsize)


def _get_workspace_bytes(query):
    return (1 << 20) + 4 * query.numel()
