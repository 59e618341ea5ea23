"""Build the directory that holds the torch_npu wheel and the fake CANN's libraries."""

import fcntl
import hashlib
import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

WHEEL = "torch_npu==2.14.0"
SOURCES = Path(__file__).resolve().parent / "cann"
REPOSITORY = SOURCES.parents[3]
HOME = REPOSITORY / ".fake-cann"
SITE = HOME / "site"
CANN = HOME / "cann"
LIBRARIES = CANN / "lib64"

# These libraries are symlinks to libascendcl.so.
LIBRARY_ALIASES = "acl_op_compiler acl_tdt_channel atb ge_runner graph hccl nnopbase opapi"
CANN_SYMBOL = re.compile(r"acl|rt[A-Z]|Hccl|Msprof|_ZN?K?(2ge|3atb|4gert)")


def prepare_installation():
    """Unpack torch_npu and build the libraries, under a lock, unless they are up to date."""
    HOME.mkdir(exist_ok=True)
    with open(HOME / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        _rebuild_if_stale(SITE, _unpack_wheel, WHEEL, sys.version_info[:2])
        sources = [path.read_bytes() for path in [Path(__file__), *sorted(SOURCES.iterdir())]]
        _rebuild_if_stale(
            CANN, _build_cann, sources, sys.version, importlib.metadata.version("torch")
        )


def get_environment():
    """Return the environment variables of a process that runs on the fake CANN."""

    def prepend_paths(name, *paths):
        return os.pathsep.join(filter(None, [*map(str, paths), os.environ.get(name)]))

    return os.environ | {
        "PYTHONPATH": prepend_paths("PYTHONPATH", CANN / "python", SITE, REPOSITORY),
        "LD_LIBRARY_PATH": prepend_paths("LD_LIBRARY_PATH", LIBRARIES),
        "ASCEND_HOME_PATH": str(CANN),
        "ASCEND_OPP_PATH": str(CANN / "opp"),
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "1",
        # torch_npu does not load beside another accelerator.
        "CUDA_VISIBLE_DEVICES": "",
    }


def _rebuild_if_stale(directory, build, *inputs):
    """Delete `directory` and call `build`, unless its stamp matches the hash of `inputs`."""
    stamp = directory / "stamp"
    digest = hashlib.sha256(repr(inputs).encode()).hexdigest()
    if not stamp.exists() or stamp.read_text() != digest:
        shutil.rmtree(directory, ignore_errors=True)
        build()
        stamp.write_text(digest)


def _unpack_wheel():
    uv = shutil.which("uv", path=Path(sys.executable).parent) or "uv"
    options = ["--quiet", "--no-deps", "--compile-bytecode", "--python", sys.executable]
    subprocess.run([uv, "pip", "install", *options, "--target", SITE, WHEEL], check=True)


def _build_cann():
    # torch_npu checks that the last three exist.
    for name in "lib64", "python", "opp", "runtime", "compiler":
        (CANN / name).mkdir(parents=True)
    (CANN / "python/sitecustomize.py").write_text(
        "from tests.npu.fake_cann import boot\n\nboot.install_import_hook()\n"
    )

    torch = Path(importlib.util.find_spec("torch").origin).parent
    shim = [SOURCES / "torch_shim.cpp", f"-I{torch}/include", f"-L{torch}/lib", "-lc10"]
    _compile("libtorch_shim.so", *shim)

    runtime = CANN / "runtime/runtime.o"
    _compile(runtime, "-c", "-O2", SOURCES / "runtime.cpp")
    generated = CANN / "runtime/generated.cpp"
    generated.write_text(_generate_stubs(_list_symbols(runtime, "--defined-only")))
    _compile("libascendcl.so", runtime, generated, "-Wl,-soname,libascendcl.so")
    for name in LIBRARY_ALIASES.split():
        (LIBRARIES / f"lib{name}.so").symlink_to("libascendcl.so")


def _compile(output, *arguments):
    command = ["g++", "-std=c++20", "-shared", "-fPIC", *arguments, "-o", LIBRARIES / output]
    subprocess.run(command, check=True)


def _list_symbols(binary, *options):
    return set(subprocess.check_output(["nm", "-j", *options, binary], text=True).split())


def _generate_stubs(defined):
    """Return C++ stubs for the CANN symbols that torch_npu uses and that are not in `defined`."""
    package = SITE / "torch_npu"
    bodies = {}
    for binary in [*package.glob("_C*.so"), *package.glob("lib/*.so")]:
        for name in filter(CANN_SYMBOL.match, _list_symbols(binary, "-D", "--undefined-only")):
            bodies[name] = f'fake_cann_unmodelled("{name}")'
    text = (package / "lib/libtorch_npu.so").read_bytes()
    for match in re.findall(rb"\0(aclnn\w+?)(?:Get(?:Max)?WorkspaceSize)?(?=\0)", text):
        name = match.decode()
        # The caller checks the arguments in the first, and the task queue launches with the last.
        bodies[f"{name}GetWorkspaceSize"] = f'fake_cann_kernel("{name}")'
        bodies[f"{name}GetMaxWorkspaceSize"] = "0"
        bodies[name] = "fake_cann_launch()"
    lines = ["int fake_cann_unmodelled(const char *), fake_cann_kernel(const char *);"]
    lines += ["int fake_cann_launch();"]
    lines += [
        f"int {name}() {{ return {bodies[name]}; }}" for name in sorted(bodies.keys() - defined)
    ]
    return 'extern "C" {\n' + "\n".join(lines) + "\n}\n"
