"""Source conventions that ruff has no rule for."""

import ast

import pytest

from tests.contract import sources
from tests.support import REPOSITORY_ROOT

# vLLM expects a compiler backend to increment these counters.
WRITABLE_OBJECTS = ("vllm.compilation.counter.compilation_counter",)
# The command owns its process, and configures the engine that it starts through the environment.
ENVIRONMENT_OWNER = "vllm_plugin.cli"
MUTATING_METHODS = {"append", "clear", "extend", "insert", "pop", "remove", "setdefault", "update"}
PATCHING_CALLS = {"addFilter", "set_env_var", "putenv", "unsetenv"}


def find_monkey_patches(tree, imports, may_write_environment=False):
    """Yield each node of `tree` that changes code or global state of another package.

    Args:
        tree: The syntax tree of a module.
        imports: The qualified name for each name that the module imports.
        may_write_environment: Whether to accept changes to `os.environ`.
    """

    def is_foreign(node):
        attributes = []
        while isinstance(node, ast.Attribute | ast.Subscript):
            attributes.insert(0, getattr(node, "attr", "[]"))
            node = node.value
        if not isinstance(node, ast.Name) or node.id not in imports:
            return False
        name = ".".join([imports[node.id], *attributes])
        allowed = [sources.PLUGIN, *WRITABLE_OBJECTS] + ["os.environ"] * may_write_environment
        return not any(sources.is_in_package(name, each) for each in allowed)

    def is_monkey_patch(node):
        match node:
            case ast.Import(aliases) | ast.ImportFrom(_, aliases):
                names = [getattr(node, "module", None) or "", *(each.name for each in aliases)]
                return any("mock" in name.split(".") for name in names)
            case ast.Attribute(owner, name, ast.Store() | ast.Del()):
                return name == "__class__" or is_foreign(owner)
            case ast.Subscript(owner, _, ast.Store() | ast.Del()):
                return is_foreign(owner)
            case ast.Call(ast.Name("setattr" | "delattr"), [owner, name, *_]):
                return is_foreign(owner) or getattr(name, "value", None) == "__class__"
            case ast.Call(ast.Name(name) | ast.Attribute(_, name)) if name in PATCHING_CALLS:
                return True
            case ast.Call(ast.Attribute(owner, "patch")):  # Of torch's config modules.
                return is_foreign(owner)
            # On a bare module name this is a function, such as `os.remove` or `numpy.append`.
            case ast.Call(ast.Attribute(owner, name)) if name in MUTATING_METHODS:
                is_module = isinstance(owner, ast.Name) and "." not in imports.get(owner.id, ".")
                return not is_module and is_foreign(owner)
        return False

    return filter(is_monkey_patch, ast.walk(tree))


def find_packed_literals(tree):
    """Yield each literal in `tree` that is unpacked where its elements could be written out."""
    for node in ast.walk(tree):
        match node:
            case ast.Starred(ast.Tuple() | ast.List()):
                yield node
            case ast.keyword(None, ast.Dict(keys)):
                if all(isinstance(key, ast.Constant) and key.value.isidentifier() for key in keys):
                    yield node
            case ast.Dict(keys, values):
                pairs = zip(keys, values, strict=True)
                yield from (item for key, item in pairs if not key and isinstance(item, ast.Dict))


def test_only_the_patches_package_monkey_patches():
    violations = [
        f"{module}:{node.lineno}: {ast.unparse(node)}"
        for module in sources.list_modules(sources.PLUGIN)
        if not sources.is_in_package(module, sources.PATCHES)
        for node in find_monkey_patches(
            sources.parse_module(module),
            sources.get_imports(module),
            may_write_environment=sources.is_in_package(module, ENVIRONMENT_OWNER),
        )
    ]
    assert not violations, "\n".join(["Move these to patches/:", *violations])


def test_no_literal_is_packed_only_to_be_unpacked():
    violations = [
        f"{path.relative_to(REPOSITORY_ROOT)}:{node.lineno}"
        for directory in ("vllm_plugin", "patches", "benchmarks", "examples", "tests")
        for path in sorted((REPOSITORY_ROOT / directory).rglob("*.py"))
        for node in find_packed_literals(ast.parse(path.read_text()))
    ]
    assert not violations, "\n".join(["Write the elements out, or pass a record:", *violations])


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("from unittest.mock import patch", True),
        ("from unittest import mock", True),
        ("import unittest.mock", True),
        ("sampler.__class__ = Sampler", True),
        ("setattr(sampler, '__class__', Sampler)", True),
        ("torch.cuda.graph = capture", True),
        ("del Worker.shutdown", True),
        ("setattr(Worker, name, method)", True),
        ("os.environ['NAME'] = '1'", True),
        ("os.environ.setdefault('NAME', '1')", True),
        ("Worker.hooks.append(hook)", True),
        ("torch._inductor.config.patch(settings)", True),
        ("logger.addFilter(is_kept)", True),
        ("self.graph = torch.cuda.graph", False),
        ("config.cache_dir = os.environ.get('NAME')", False),
        ("os.remove(path)", False),
        ("native.isa = 1", False),
    ],
)
def test_a_monkey_patch_is_detected(source, expected):
    imports = {
        "torch": "torch",
        "os": "os",
        "Worker": "vllm.Worker",
        "native": "vllm_plugin.native",
    }
    assert any(find_monkey_patches(ast.parse(source), imports)) == expected


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("launch(*(a, b), c)", True),
        ("flags = [*['-a', 1], *others]", True),
        ("launch(**{'a': 1})", True),
        ("options = {**{'a': 1}, 'b': 2}", True),
        ("launch(*arguments, **options)", False),
        ("launch(*(x for x in xs), *(None,) * 3)", False),
        ("launch(**{name: 1})", False),
    ],
)
def test_a_packed_literal_is_detected(source, expected):
    assert any(find_packed_literals(ast.parse(source))) == expected
