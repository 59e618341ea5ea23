"""List the names of vLLM, torch and Triton that the plugin imports, overrides, patches or uses.

Every name of vLLM is listed, every name of Triton outside its kernel language, and those of torch
that are private or patched. The scan reads source and imports nothing, so it covers every device on
any machine. Where the source does not tell an object's class, it lists every plausible class.

`python -m tests.contract.scan` writes contract.txt for the installed versions.
"""

import ast
import re
from pathlib import Path

from tests.contract import sources
from tests.contract.sources import (
    FUNCTION_NODES,
    PLUGIN,
    get_imports,
    get_members,
    is_in_package,
    list_classes,
    list_modules,
    qualify_name,
    resolve_name,
)

CONTRACT_PATH = Path(__file__).with_name("contract.txt")
_SCANNED_PACKAGES = "vllm", "torch", "triton"
# A name with several usages is listed with the last one.
_USAGES = "uses", "imports", "overrides", "patches"
_PRIVATE_COMPONENT = re.compile(r"(^|\.)_[A-Za-z]")


def _is_scanned(name):
    return name.partition(".")[0] in _SCANNED_PACKAGES


def _is_unstable(name):
    """Return whether the qualified `name` is one that a new release may change without notice."""
    if is_in_package(name, "torch"):
        return bool(_PRIVATE_COMPONENT.search(name)) and not is_in_package(name, "torch.ops")
    return _is_scanned(name) and not is_in_package(name, "triton.language")


def _format_line(usage, definition):
    if not isinstance(definition.node, FUNCTION_NODES):
        return f"{usage} {definition.name}"
    return f"{usage} {definition.name}({', '.join(sources.list_parameters(definition.node))})"


def _list_plugin_classes():
    return [definition for module in list_modules(PLUGIN) for definition in list_classes(module)]


def find_overrides():
    """Yield the node of each member of our classes, with the foreign definition it overrides."""
    for plugin_class in _list_plugin_classes():
        ancestors = sources.list_ancestors(plugin_class)
        bases = [ancestor.name for ancestor in ancestors if _is_unstable(ancestor.name)]
        for ancestor in ancestors:
            if is_in_package(ancestor.name, PLUGIN):
                for name, node in get_members(ancestor.node).items():
                    results = (resolve_name(f"{base}.{name}") for base in bases)
                    if overridden := next(filter(None, results), None):
                        yield node, overridden


def _find_patch_targets(module):
    """Yield the qualified owner and the name of each attribute that `module` replaces.

    The owner of an attribute of a local variable is a name inside `module`.
    """

    def get_owner(node):
        return node.value if isinstance(node, ast.Constant) else qualify_name(module, node)

    is_patch_module = is_in_package(module, sources.PATCHES)
    for node in ast.walk(sources.parse_module(module)):
        match node:
            case ast.Attribute(owner, name) if sources.is_attribute_write(node):
                root = ast.unparse(owner).partition(".")[0]
                if root in get_imports(module) or (is_patch_module and root != "self"):
                    yield get_owner(owner), name
            case ast.Call(ast.Name("patch"), [ast.Constant(target), *_]):
                yield target.rpartition(".")[::2]
            case ast.Call(ast.Attribute(ast.Name("patch"), "multiple"), [owner], keywords):
                yield from ((get_owner(owner), each.arg) for each in keywords if each.arg)
            case ast.Call(ast.Attribute(_, "object"), [owner, ast.Constant(name), *_]):
                yield get_owner(owner), name
            case ast.Call(ast.Name("wrap_function"), [owner, ast.Constant(name)]):
                yield get_owner(owner), name
            # A row in a table of hooks.
            case ast.Tuple([owner, ast.Constant(str(name)), ast.Name()]) if is_patch_module:
                yield get_owner(owner), name


def _find_kernel_overrides():
    """Yield the Triton kernels of vLLM that the tables in `torch_kernels` name in strings."""
    nodes = ast.walk(sources.parse_module("vllm_plugin.worker.torch_kernels"))
    for table in (node for node in nodes if isinstance(node, ast.Dict)):
        for key, value in zip(table.keys, table.values, strict=True):
            if isinstance(value, ast.Dict):
                yield from (f"vllm.v1.worker.gpu.{key.value}.{name.value}" for name in value.keys)
            elif isinstance(key, ast.Constant) and key.value.startswith("vllm."):
                yield key.value


def _find_usages():
    """Return the usage of each qualified name, and of each attribute of an unknown class."""
    qualified, unqualified = dict.fromkeys(_find_kernel_overrides(), "patches"), {}
    for module in list_modules(PLUGIN):
        nodes = [n for n in ast.walk(sources.parse_module(module)) if isinstance(n, ast.Attribute)]
        attributes = {node.attr for node in nodes if not node.attr.startswith("__")}
        names = {*get_imports(module).values(), *(qualify_name(module, node) for node in nodes)}
        for name in filter(resolve_name, filter(_is_unstable, names)):
            if qualified.get(name) != "patches":
                qualified[name] = "imports"
            # The public attributes of a private class are private too.
            if not is_in_package(name, "vllm") and sources.is_class(resolve_name(name)):
                qualified = {f"{name}.{attribute}": "uses" for attribute in attributes} | qualified
        for attribute in filter(_PRIVATE_COMPONENT.match, attributes):
            unqualified.setdefault(attribute, "uses")
        for owner, attribute in _find_patch_targets(module):
            if _is_scanned(owner):
                qualified[f"{owner}.{attribute}"] = "patches"
            elif is_in_package(owner, module) and not attribute.startswith("__"):
                unqualified[attribute] = "patches"
    return qualified, unqualified


def _find_classes_near(methods):
    """Return the classes of each vLLM or compiler module that defines one of `methods`."""
    pattern = re.compile(rf"^    def ({'|'.join(methods)})\(", re.MULTILINE)
    return [
        definition.name
        for package in ("vllm", "torch._dynamo", "torch._inductor", "triton.runtime")
        for module in list_modules(package)
        if pattern.search(sources.find_file(module).read_text())
        for definition in list_classes(module)
    ]


def scan_contract():
    """Return the lines of contract.txt for the plugin's source and the installed packages."""
    qualified, unqualified = _find_usages()
    usages = {("overrides", definition) for _, definition in find_overrides()}
    usages |= {(usage, resolve_name(name)) for name, usage in qualified.items()}
    classes = {each.name for each in map(resolve_name, qualified) if sources.is_class(each)}
    own_members = {name for each in _list_plugin_classes() for name in get_members(each.node)}
    unresolved = {
        name
        for name in filter(_PRIVATE_COMPONENT.match, unqualified.keys() - own_members)
        if not any(resolve_name(f"{owner}.{name}") for owner in classes)
    }
    other_classes = _find_classes_near(unresolved)
    for name, usage in unqualified.items():
        owners = other_classes if name in unresolved else classes
        usages |= {(usage, resolve_name(f"{owner}.{name}")) for owner in owners}
    # What does not resolve is a name that a patch adds, or an attribute of another class.
    ranked = sorted(usages, key=lambda pair: _USAGES.index(pair[0]))
    lines = {each.name: _format_line(usage, each) for usage, each in ranked if each}
    return [lines[name] for name in sorted(lines)]


if __name__ == "__main__":
    CONTRACT_PATH.write_text("\n".join(scan_contract()) + "\n")
