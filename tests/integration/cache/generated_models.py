"""Generate the source of small models, each of which reads external state in a different way."""

from typing import NamedTuple

HEADER = """
import collections, contextvars, dataclasses, enum, functools, importlib.util, inspect
import math, operator, os, random, re, sys, types, weakref
import numpy as np
import torch
from os import environ, getenv
from vllm import envs

constant = torch.compiler.assume_constant_result
"""


class StateAccess(NamedTuple):
    """One way in which a `forward` can read state that is not in its source.

    In the source text, each `$` is replaced by a suffix that makes the names unique in a module.

    Attributes:
        setup: Statements that run at import and create the state from `value`, which is 2 or 3.
        expression: Reads the state, and evaluates to a number that depends on `value`.
        is_cacheable: Whether unchanged state must be a cache hit. If not, a retrace is allowed.
    """

    setup: str
    expression: str
    is_cacheable: bool = True


SET_ENV = "os.environ['SCALE$'] = str(value)\n"
SET_ENV_IF_3 = "if value == 3: os.environ['SCALE$'] = '3'\n"
DEFINE_TABLE = "table$ = {'scale': value}\n"
DEFINE_MODULE = "other$ = types.ModuleType('other$')\n"
SET_ATTRIBUTE_IF_3 = "if value == 3: owner$.extra = 3\n"
CATCH_ATTRIBUTE_ERROR = (
    "def read$():\n try: return owner$.extra\n except AttributeError: return 2\n"
)
DEFINE_OWNER = {
    "module": "owner$ = types.ModuleType('owner$')\n",
    "class": "class owner$: pass\n",
    "function": "def owner$(): pass\n",
    "instance": "class Owner$: pass\nowner$ = Owner$()\n",
}

STATE_ACCESSES = {
    "os.getenv": StateAccess(SET_ENV, "float(os.getenv('SCALE$'))"),
    "getenv": StateAccess(SET_ENV, "float(getenv('SCALE$', '1'))"),
    "getenv of an unset variable": StateAccess(SET_ENV_IF_3, "float(os.getenv('SCALE$', '2'))"),
    "os.getenvb": StateAccess(SET_ENV, "2 + (os.getenvb(b'SCALE$') == b'3')"),
    "os.environ[]": StateAccess(SET_ENV, "float(os.environ['SCALE$'])"),
    "environ.get": StateAccess(SET_ENV_IF_3, "float(environ.get('SCALE$', '2'))"),
    "in os.environ": StateAccess(SET_ENV_IF_3, "2 + ('SCALE$' in os.environ)"),
    "len(os.environ)": StateAccess(SET_ENV_IF_3, "2 + len(os.environ) % 2"),
    "vllm.envs": StateAccess("os.environ['VLLM_PORT'] = str(value)", "envs.VLLM_PORT"),
    "cached environment variable": StateAccess(
        SET_ENV + "@functools.cache\ndef read$(): return int(os.getenv('SCALE$'))", "read$()"
    ),
    "constant result": StateAccess(
        DEFINE_TABLE + "@constant\ndef read$(name): return table$[name]", "read$('scale')"
    ),
    "cached constant result": StateAccess(
        SET_ENV + "@functools.cache\n@constant\ndef read$(): return int(getenv('SCALE$'))",
        "read$()",
    ),
    "constant result that is a dict": StateAccess(
        DEFINE_TABLE + "@constant\ndef read$(): return table$", "read$()['scale']"
    ),
    "constant result that is an object": StateAccess(
        "class Holder$: scale = value\n@constant\ndef read$(): return Holder$()",
        "read$().scale",
        is_cacheable=False,
    ),
    "constant result of a closure": StateAccess(
        "read$ = (lambda v: constant(lambda: v))(value)", "read$()", is_cacheable=False
    ),
    "constant result of a method": StateAccess(
        "class Holder$:\n @constant\n def read(self): return self.scale\n"
        "holder$ = Holder$()\nholder$.scale = value",
        "holder$.read()",
        is_cacheable=False,
    ),
    "global": StateAccess("scale$ = value", "scale$"),
    "globals()": StateAccess("scale$ = value", "globals()['scale$']", is_cacheable=False),
    "shadowed builtin": StateAccess("if value == 3: round = lambda x: 3", "round(2.1)"),
    "closure": StateAccess("read$ = (lambda v: lambda: v)(value)", "read$()"),
    "default": StateAccess("def read$(v=value): return v", "read$()"),
    "keyword default": StateAccess("def read$(*, v=value): return v", "read$()"),
    "function attribute": StateAccess("def owner$(): pass\nowner$.scale = value", "owner$.scale"),
    "partial": StateAccess("read$ = functools.partial(operator.add, value)", "read$(0)"),
    "replaced code": StateAccess("read$ = eval(f'lambda: {value}')", "read$()"),
    "generated function": StateAccess("read$ = eval('lambda: scale', {'scale': value})", "read$()"),
    "signature": StateAccess(
        "def owner$(v=value): pass",
        "inspect.signature(owner$).parameters['v'].default",
        is_cacheable=False,
    ),
    "class attribute": StateAccess("class Holder$: scale = value", "Holder$.scale"),
    "attribute of a new instance": StateAccess("class Holder$: scale = value", "Holder$().scale"),
    "attribute through super": StateAccess(
        "class Base$: scale = value\nclass Holder$(Base$):\n def read(self): return super().scale",
        "Holder$().read()",
    ),
    "default of a constructor": StateAccess(
        "class Holder$:\n def __init__(self, v=value): self.scale = v", "Holder$().scale"
    ),
    "closure of a method": StateAccess(
        "class Holder$:\n __getitem__ = (lambda v: lambda self, key: v)(value)", "Holder$()[0]"
    ),
    "default of a static method": StateAccess(
        "class Holder$:\n @staticmethod\n def read(v=value): return v", "Holder$.read()"
    ),
    "cached static method": StateAccess(
        DEFINE_TABLE + "class Holder$:\n unused = property(operator.attrgetter('a'))\n"
        " @staticmethod\n @functools.cache\n def read(): return table$['scale']",
        "Holder$.read()",
    ),
    "default of a class method": StateAccess(
        "class Holder$:\n @classmethod\n def read(cls, v=value): return v", "Holder$.read()"
    ),
    "property": StateAccess(
        "class Holder$:\n scale = property((lambda v: lambda self: v)(value))\nholder$ = Holder$()",
        "holder$.scale",
    ),
    "__getattr__": StateAccess(
        DEFINE_TABLE + "class Holder$:\n def __getattr__(self, name):\n"
        "  if name in table$: return table$[name]\n  raise AttributeError(name)\n"
        "holder$ = Holder$()",
        "holder$.scale",
    ),
    "callable object": StateAccess(
        "class Holder$:\n def __call__(self): return self.scale\n"
        "read$ = Holder$()\nread$.scale = value",
        "read$()",
    ),
    "slots": StateAccess(
        "class Holder$: __slots__ = ['scale']\nholder$ = Holder$()\nholder$.scale = value",
        "holder$.scale",
    ),
    "dataclass default": StateAccess(
        "@dataclasses.dataclass\nclass Holder$: scale: int = value", "Holder$().scale"
    ),
    "dataclass field": StateAccess(
        "@dataclasses.dataclass\nclass Holder$: scale: int = value\nholder$ = Holder$()",
        "dataclasses.fields(holder$)[0].default",
    ),
    "frozen dataclass": StateAccess(
        "@dataclasses.dataclass(frozen=True)\nclass Holder$: scale: int\nholder$ = Holder$(value)",
        "holder$.scale",
    ),
    "namedtuple": StateAccess(
        "holder$ = collections.namedtuple('Holder', 'scale')(value)", "holder$.scale"
    ),
    "namedtuple default": StateAccess(
        "Holder$ = collections.namedtuple('Holder$', 'scale', defaults=[value])",
        "Holder$().scale",
        is_cacheable=False,
    ),
    "namespace": StateAccess("holder$ = types.SimpleNamespace(scale=value)", "holder$.scale"),
    "enum value": StateAccess("class Kind$(enum.Enum): A = value", "Kind$.A.value"),
    "enum iteration": StateAccess(
        "class Kind$(enum.Enum): A = value", "sum(k.value for k in Kind$)"
    ),
    "dict item": StateAccess(DEFINE_TABLE, "table$.get('scale')"),
    "KeyError": StateAccess(
        "table$ = {value: 3}\ndef read$():\n try: return table$[3]\n except KeyError: return 2",
        "read$()",
    ),
    "key from a global": StateAccess("key$ = 2\ntable$ = {value: 0}", "3 - (key$ in table$)"),
    "key that is a class": StateAccess("table$ = {[int, str][value - 2]: 3}", "table$.get(str, 2)"),
    "member from a global": StateAccess("key$ = 2\nmembers$ = {value}", "3 - (key$ in members$)"),
    "defaultdict": StateAccess(
        "table$ = collections.defaultdict(int, {value: 1})", "2 + table$.get(3, 0)"
    ),
    "IndexError": StateAccess(
        "items$ = [3] * value\ndef read$():\n try: return items$[2]\n except IndexError: return 2",
        "read$()",
    ),
    "vars": StateAccess(
        DEFINE_OWNER["instance"] + SET_ATTRIBUTE_IF_3, "vars(owner$).get('extra', 2)"
    ),
    "length of __dict__": StateAccess(
        DEFINE_OWNER["instance"] + SET_ATTRIBUTE_IF_3, "2 + len(owner$.__dict__)"
    ),
    "dir": StateAccess(
        DEFINE_OWNER["class"] + SET_ATTRIBUTE_IF_3,
        "2 + ('extra' in dir(owner$))",
        is_cacheable=False,
    ),
    "__dict__ of a class": StateAccess(
        DEFINE_OWNER["class"] + SET_ATTRIBUTE_IF_3, "owner$.__dict__.get('extra', 2)"
    ),
    "__dict__ of a module": StateAccess(
        DEFINE_OWNER["module"] + SET_ATTRIBUTE_IF_3, "owner$.__dict__.get('extra', 2)"
    ),
    "optional global": StateAccess(
        "if value == 3: extra$ = 3", "globals().get('extra$', 2)", is_cacheable=False
    ),
    "hasattr of a new instance": StateAccess(
        DEFINE_OWNER["class"] + SET_ATTRIBUTE_IF_3, "2 + hasattr(owner$(), 'extra')"
    ),
    "inherited attribute": StateAccess(
        "class Base$: extra = 2\nclass owner$(Base$): pass\n" + SET_ATTRIBUTE_IF_3, "owner$.extra"
    ),
    "shadowed class attribute": StateAccess(
        "class Holder$: extra = 2\nowner$ = Holder$()\n" + SET_ATTRIBUTE_IF_3, "owner$.extra"
    ),
    "repr": StateAccess(
        "class Holder$:\n def __repr__(self): return self.text\n"
        "holder$ = Holder$()\nholder$.text = 'a' * value",
        "len(f'{holder$}') + len(str(holder$))",
        is_cacheable=False,
    ),
    "logger": StateAccess(
        "import logging\nlogger$ = logging.Logger('', value)",
        "2 + logger$.isEnabledFor(2)",
        is_cacheable=False,
    ),
    "sys.argv": StateAccess("sys.argv = [''] * value", "len(sys.argv)"),
    "bound method of a dict": StateAccess(
        DEFINE_TABLE + "read$ = table$.get", "read$('scale')", is_cacheable=False
    ),
    "dict order": StateAccess("table$ = dict.fromkeys([value, 5 - value])", "next(iter(table$))"),
    "set member": StateAccess("members$ = {value}", "2 + (3 in members$)"),
    "list length": StateAccess("items$ = [0] * value", "len(items$)"),
    "deque": StateAccess("items$ = collections.deque([value])", "items$[0]"),
    "range": StateAccess("items$ = range(value)", "len(items$)"),
    "bytes": StateAccess("data$ = bytes(value)", "len(data$)"),
    "regular expression": StateAccess(
        "pattern$ = re.compile('a' * value)", "len(pattern$.pattern)"
    ),
    "context variable": StateAccess(
        "scale$ = contextvars.ContextVar('scale')\nscale$.set(value)",
        "scale$.get()",
        is_cacheable=False,
    ),
    "weak reference": StateAccess(
        "class Holder$: pass\nholder$ = Holder$()\nholder$.scale = value\n"
        "ref$ = weakref.ref(holder$)",
        "ref$().scale",
    ),
    "identity": StateAccess(
        "class Holder$: pass\na$ = Holder$()\nb$ = a$ if value == 3 else Holder$()",
        "2 + (a$ is b$)",
    ),
    "sentinel": StateAccess("a$ = object()\nb$ = a$ if value == 3 else object()", "2 + (a$ is b$)"),
    "identity of lists": StateAccess("a$ = []\nb$ = a$ if value == 3 else []", "2 + (a$ is b$)"),
    "identity of functions": StateAccess(
        "a$, b$ = [lambda: 0 for _ in 'ab']\nb$ = a$ if value == 3 else b$", "2 + (a$ is b$)"
    ),
    "registered subclass": StateAccess(
        "import abc\nclass Base$(abc.ABC): pass\nclass Holder$: pass\nholder$ = Holder$()\n"
        "if value == 3: Base$.register(Holder$)",
        "2 + isinstance(holder$, Base$)",
    ),
    "callable": StateAccess(
        "class Holder$: pass\nholder$ = Holder$()\nif value == 3: Holder$.__call__ = print",
        "2 + callable(holder$)",
    ),
    "function name": StateAccess(
        "def owner$(): pass\nowner$.__name__ = 'a' * value", "len(owner$.__name__)"
    ),
    "dict subclass": StateAccess(
        "class Table$(dict): pass\ntable$ = Table$({value: 1})", "2 + table$.get(3, 0)"
    ),
    "base class": StateAccess(
        "class Base$: pass\nclass Holder$(Base$ if value == 3 else object): pass\n"
        "holder$ = Holder$()",
        "2 + isinstance(holder$, Base$)",
    ),
    "module attribute": StateAccess(DEFINE_MODULE + "other$.scale = value", "other$.scale"),
    "module __getattr__": StateAccess(
        DEFINE_MODULE + DEFINE_TABLE + "def get$(name):\n if name in table$: return table$[name]\n"
        " raise AttributeError(name)\nother$.__getattr__ = get$",
        "other$.scale",
    ),
    "sys.modules": StateAccess(
        DEFINE_MODULE + "if value == 3: sys.modules['optional$'] = other$",
        "2 + ('optional$' in sys.modules)",
        is_cacheable=False,
    ),
    "find_spec": StateAccess(
        "if value == 2: sys.modules['wave'] = None",
        "2 + (importlib.util.find_spec('wave') is not None)",
        is_cacheable=False,
    ),
    "failed import": StateAccess(
        "if value == 2: sys.modules['colorsys'] = None\n"
        "def read$():\n try: import colorsys\n except ImportError: return 2\n return 3",
        "read$()",
        is_cacheable=False,
    ),
    "numpy scalar": StateAccess("scale$ = np.float32(value)", "scale$", is_cacheable=False),
    "numpy array": StateAccess(
        "scale$ = np.full(1, value, 'f')", "torch.from_numpy(scale$)", is_cacheable=False
    ),
    "tensor shape": StateAccess("tensor$ = torch.ones(value)", "tensor$.shape[0]"),
    "tensor attribute": StateAccess(
        "tensor$ = torch.ones(1)\ntensor$.scale = value", "tensor$.scale"
    ),
    "dtype": StateAccess(
        "dtype$ = [torch.half, torch.float][value - 2]", "torch.finfo(dtype$).bits / 16"
    ),
    "autocast cache flag": StateAccess(
        "torch.set_autocast_cache_enabled(value == 3)", "2 + torch.is_autocast_cache_enabled()"
    ),
    "deterministic mode": StateAccess(
        "torch.use_deterministic_algorithms(value == 3)",
        "2 + torch.are_deterministic_algorithms_enabled()",
    ),
    "shape from a function in the graph": StateAccess(
        "size$ = value\n@torch.compiler.allow_in_graph\ndef ones$(x): return x.new_ones(size$)",
        "ones$(torch.ones(1)).shape[0]",
    ),
    "shape from a custom op": StateAccess(
        SET_ENV + "def ones$(x: torch.Tensor) -> torch.Tensor:\n"
        " return x.new_ones(int(getenv('SCALE$')))\n"
        "op$ = torch.library.custom_op('generated_models::ones$', ones$, mutates_args=())\n"
        "op$.register_fake(ones$)",
        "torch.ops.generated_models.ones$(torch.ones(1)).shape[0]",
        is_cacheable=False,
    ),
}
for kind, define_owner in DEFINE_OWNER.items():
    setup = define_owner + SET_ATTRIBUTE_IF_3
    STATE_ACCESSES |= {
        f"hasattr of a {kind}": StateAccess(setup, "2 + hasattr(owner$, 'extra')"),
        f"getattr of a {kind}": StateAccess(setup, "getattr(owner$, 'extra', 2)"),
        f"AttributeError of a {kind}": StateAccess(setup + CATCH_ATTRIBUTE_ERROR, "read$()"),
    }

# Each defines `call$`, which reaches the function `evaluate$` through another kind of callable.
CALLERS = {
    "direct call": "call$ = evaluate$",
    "cache": "call$ = functools.lru_cache(evaluate$)",
    "partial": "call$ = functools.partial(lambda function: function(), evaluate$)",
    "closure": "call$ = (lambda function: lambda: function())(evaluate$)",
    "generator": "def call$(): return sum(function() for function in [evaluate$])",
    "bound method": "class Caller$:\n def call(self): return evaluate$()\ncall$ = Caller$().call",
    "constructor": "class Caller$:\n def __init__(self, call=evaluate$): self.result = call()\n"
    "def call$(): return Caller$().result",
}


def generate_model_source(accesses):
    """Return the source of a module whose `epilogue` multiplies `x` by each access's expression.

    Args:
        accesses: Pairs of a key of `STATE_ACCESSES` and a key of `CALLERS`. The module's global
            `VALUES` must have the `value` of each.
    """
    lines = [HEADER]
    for index, (access_name, caller_name) in enumerate(accesses):
        setup, expression, _ = STATE_ACCESSES[access_name]
        text = f"value = VALUES[{index}]\n{setup}\ndef evaluate$(): return {expression}\n"
        lines.append((text + CALLERS[caller_name]).replace("$", str(index)))
    lines.append("def epilogue(module, x):")
    lines += [f"    x = x.sin() * call{index}()" for index in range(len(accesses))]
    return "\n".join([*lines, "    return x", ""])
