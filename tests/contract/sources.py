"""Resolve dotted names in the source of the plugin and its dependencies, without importing them."""

import ast
import functools
import importlib.util
from pathlib import Path
from typing import NamedTuple

from tests.support import REPOSITORY_ROOT

PLUGIN = "vllm_plugin"
PATCHES = "vllm_plugin.patches"
DEPENDENCIES = ("vllm", "torch", "triton", "prometheus_client", "asyncio", "weakref")
FUNCTION_NODES = ast.FunctionDef, ast.AsyncFunctionDef
# The directory that contains each package.
_SEARCH_PATHS = {PLUGIN: REPOSITORY_ROOT} | {
    spec.name: Path(spec.origin).parents[bool(spec.submodule_search_locations)]
    for spec in map(importlib.util.find_spec, DEPENDENCIES)
}


class Definition(NamedTuple):
    """A module, class, function or variable.

    Attributes:
        module: The module that defines it.
        name: Its qualified name in that module, which may differ from the name it is imported by.
        node: Its syntax tree. For a variable, the target of its first assignment.
    """

    module: str
    name: str
    node: ast.AST


@functools.cache
def find_file(module):
    """Return the source file of `module`, or its stub if it is an extension, or None."""
    if (root := _SEARCH_PATHS.get(module.partition(".")[0])) is None:
        return None
    stem = root.joinpath(*module.split("."))
    suffixes = "/__init__.py", ".py", "/__init__.pyi", ".pyi"
    return next(filter(Path.is_file, (Path(f"{stem}{suffix}") for suffix in suffixes)), None)


@functools.cache
def parse_module(module):
    """Return the syntax tree of `module`."""
    return ast.parse(find_file(module).read_text())


def list_modules(package):
    """Return the names of the Python modules in `package`, sorted."""
    root = _SEARCH_PATHS[package.partition(".")[0]]
    # `vllm_plugin/patches` is a symbolic link.
    walk = root.joinpath(*package.split(".")).walk(follow_symlinks=True)
    paths = (parent / name for parent, _, names in walk for name in names if name.endswith(".py"))
    dotted = (".".join(path.relative_to(root).with_suffix("").parts) for path in paths)
    return sorted(name.removesuffix(".__init__") for name in dotted)


def is_in_package(name, package):
    """Return whether the dotted `name` is `package` or lies inside it."""
    return f"{name}.".startswith(f"{package}.")


@functools.cache
def get_imports(module):
    """Return the qualified name for each name that `module` imports, in any of its scopes."""
    package = module if find_file(module).stem == "__init__" else module.rpartition(".")[0]
    names = {}
    for node in ast.walk(parse_module(module)):
        if isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                qualified = f"{source}.{alias.name}"
                names[qualified if alias.name == "*" else alias.asname or alias.name] = qualified
        elif isinstance(node, ast.Import):
            for alias in node.names:
                top_level = alias.name.partition(".")[0]
                names[alias.asname or top_level] = alias.name if alias.asname else top_level
    return names


def is_attribute_write(node):
    """Return whether `node` is an attribute that is assigned or deleted."""
    return isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load)


@functools.cache
def get_members(scope):
    """Return the nodes that a module or class defines, by name, with the attributes of `self`."""
    members, pending = {}, list(scope.body)
    for node in pending:
        if isinstance(node, (ast.ClassDef, *FUNCTION_NODES)):
            members.setdefault(node.name, node)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            members.setdefault(node.id, node)
        else:
            pending += ast.iter_child_nodes(node)
    if isinstance(scope, ast.ClassDef):
        for node in filter(is_attribute_write, ast.walk(scope)):
            if ast.unparse(node.value) in ("self", "cls"):
                members.setdefault(node.attr, node)
    return members


def list_classes(module):
    """Return the definitions of the top-level classes of `module`."""
    return [
        Definition(module, f"{module}.{name}", node)
        for name, node in get_members(parse_module(module)).items()
        if isinstance(node, ast.ClassDef)
    ]


def qualify_name(module, expression):
    """Return the qualified name of an `expression` in `module`, such as `a.b.c` or `a.b[c]`."""
    first, dot, rest = ast.unparse(expression).partition("[")[0].partition(".")
    return get_imports(module).get(first, f"{module}.{first}") + dot + rest


@functools.cache
def resolve_name(name, visited=frozenset()):
    """Return the definition of the qualified `name`, through imports and base classes, or None.

    `visited` has the names that led here, since modules import each other in cycles.
    """
    if find_file(name):
        return Definition(name, name, parse_module(name))
    parent_name, _, member = name.rpartition(".")
    if not parent_name or name in visited or (parent := resolve_name(parent_name)) is None:
        return None
    if isinstance(parent.node, ast.Module) and member not in get_members(parent.node):
        imports = get_imports(parent.module)
        candidates = [imports.get(member), *(key[:-1] + member for key in imports if "*" in key)]
        results = (resolve_name(each, visited | {name}) for each in candidates if each)
        return next(filter(None, results), None)
    for scope in list_ancestors(parent) if is_class(parent) else [parent]:
        if isinstance(scope.node, ast.Module | ast.ClassDef) and member in get_members(scope.node):
            return Definition(
                scope.module, f"{scope.name}.{member}", get_members(scope.node)[member]
            )
    return None


def is_class(definition):
    """Return whether `definition`, which may be None, is that of a class."""
    return definition is not None and isinstance(definition.node, ast.ClassDef)


@functools.cache
def list_ancestors(definition):
    """Return the class `definition` and its base classes, depth first."""
    ancestors = [definition]
    for base in definition.node.bases:
        parent = resolve_name(qualify_name(definition.module, base))
        if is_class(parent) and parent != definition:
            ancestors += list_ancestors(parent)
    return ancestors


def list_parameters(function):
    """Return the parameter names of the `function` node. A trailing `=` marks a default."""
    arguments = function.args
    positional = arguments.posonlyargs + arguments.args
    required_count = len(positional) - len(arguments.defaults)
    names = [each.arg + "=" * (index >= required_count) for index, each in enumerate(positional)]
    if arguments.vararg or arguments.kwonlyargs:
        names.append("*" + (arguments.vararg.arg if arguments.vararg else ""))
    keyword_only = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    names += [argument.arg + "=" * bool(default) for argument, default in keyword_only]
    return names + ([f"**{arguments.kwarg.arg}"] if arguments.kwarg else [])


def contains_fragment(name, fragment):
    """Return whether the source of the function, class or module `name` contains `fragment`.

    Whitespace is ignored. Raises LookupError if `name` is not defined.
    """
    if (definition := resolve_name(name)) is None:
        raise LookupError(f"{name} is not defined")
    lines = find_file(definition.module).read_text().split("\n")
    if not isinstance(definition.node, ast.Module):
        lines = lines[definition.node.lineno - 1 : definition.node.end_lineno]
    return "".join(fragment.split()) in "".join("".join(lines).split())
