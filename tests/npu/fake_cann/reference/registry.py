"""The registry of reference kernels, which rejects the arguments that they do not model."""

import functools
import inspect

import torch

from . import rules

KERNELS = {}


def register_kernel(name, **unmodelled_defaults):
    """Return a decorator that registers a function of the schema arguments that it models.

    Every other argument must be None, or have its value in `unmodelled_defaults`.
    """

    def register(function):
        modelled = frozenset(inspect.signature(function).parameters)

        @functools.wraps(function)
        def run_checked(**arguments):
            with rules.name_op_in_errors(name):
                for argument, value in arguments.items():
                    if argument not in modelled and value is not None:
                        default = unmodelled_defaults.get(argument)
                        is_default = not isinstance(value, torch.Tensor) and value == default
                        rules.require(is_default, f"{argument} is only modelled as {default!r}")
                return function(**{argument: arguments[argument] for argument in modelled})

        KERNELS[name] = run_checked
        return function

    return register
