"""Find the global memory accesses that a compiled kernel can make before its `gdc_wait`."""

import re
import subprocess
import tempfile
from collections import defaultdict

import triton

WAIT = "griddepcontrol.wait"
REGISTER = r"%\w+"


def _get_instructions_before_wait(ptx):
    """Return every instruction on any path from the entry that has not passed the wait."""
    lines = [
        statement.strip()
        for line in ptx[ptx.index(".entry") :].splitlines()
        for statement in line.partition("//")[0].split(";")
    ]
    pending, reached = [0], set()
    while pending:
        if (index := pending.pop()) in reached or WAIT in (line := lines[index]):
            continue
        reached.add(index)
        if jump := re.search(r"\bbra(?:\.uni)?\s+(\S+)", line):
            pending.append(lines.index(jump[1] + ":"))
        if not re.match(r"bra\b|ret\b", line):
            pending.append(index + 1)
    return [lines[index] for index in sorted(reached)]


def _flatten_signature(named_types):
    """Yield each PTX parameter's name and type. A plain tuple's items are named `tuple[index]`."""
    for name, parameter_type in named_types:
        if isinstance(parameter_type, tuple):
            names = getattr(
                parameter_type,
                "_fields",
                [f"{name}[{index}]" for index in range(len(parameter_type))],
            )
            yield from _flatten_signature(zip(names, parameter_type, strict=True))
        elif parameter_type != "constexpr":
            yield name, parameter_type


def find_early_accesses(kernel):
    """Return, for each kind of access, the pointer arguments that its address derives from."""
    arguments = list(_flatten_signature(kernel.src.signature.items()))
    lines = _get_instructions_before_wait(kernel.asm["ptx"])
    sources, accesses, shared_sources = defaultdict(set), defaultdict(set), set()
    for line in lines * 2:  # Twice, for loop-carried values.
        line = re.sub(r"^@\S+\s+", "", line)
        registers = re.findall(REGISTER, line)
        if registers and (parameter := re.search(r"_param_(\d+)", line)):
            # Triton adds parameters of its own at the end.
            for name, parameter_type in arguments[int(parameter[1]) :][:1]:
                sources[registers[0]] |= {name} if parameter_type.startswith("*") else set()
        elif access := re.match(r"(ld|st|atom|red|cp|prefetch)\S*\.global", line):
            address = re.findall(rf"\[\s*({REGISTER})", line)[-1]
            accesses[access[1]] |= sources[address] or {"unknown"}
        elif re.match(r"st\.shared|stmatrix", line):
            shared_sources |= set().union(*(sources[name] for name in registers))
        elif re.match(r"ld\.shared|ldmatrix", line):  # It may load any address that was stored.
            for name in registers[:-1]:
                sources[name] |= shared_sources
        elif registers:
            sources[registers[0]] |= set().union(*(sources[name] for name in registers[1:]))
    return dict(accesses)


def disassemble_kernel(kernel):
    """Return the SASS of `kernel`."""
    with tempfile.NamedTemporaryFile() as binary:
        binary.write(kernel.asm["cubin"])
        binary.flush()
        command = [triton.knobs.nvidia.nvdisasm.path, "-c", binary.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
