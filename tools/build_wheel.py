"""Builds a wheel that carries its own libraries, for the Python that runs this and its PyTorch. See `make wheel`."""

import argparse
import importlib.metadata
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import lief
import torch

ROOT = Path(__file__).resolve().parents[1]
PLATFORM = f"manylinux_2_35_{platform.machine()}"
CUDA = torch.version.cuda.split(".")[0] if torch.version.cuda else None

# These come with PyTorch, and a process must have only one of each. So oneDNN runs on PyTorch's OpenMP threads.
PYTORCHS_LIBRARIES = ["libtorch*", "libc10*", "libgomp.so*", "libcudart.so*", "libnvrtc.so*"]
PYTORCHS_FOLDERS = ["torch/lib", f"nvidia/cu{CUDA}/lib"] if CUDA else ["torch/lib"]

# These are the conda packages whose code ends up in the wheel.
CARRIED_PACKAGES = ["libabseil", "libhwy", "libprotobuf", "nlohmann_json", "onednn"]


def run(*command: str | Path) -> None:
    if status := subprocess.run(command).returncode:
        sys.exit(status)


def only(folder: Path, pattern: str) -> Path:
    (path,) = folder.glob(pattern)
    return path


def conda_record(tools: Path, package: str) -> dict[str, str]:
    record: dict[str, str] = json.loads(only(tools / "conda-meta", f"{package}-[0-9]*.json").read_text())
    return record


def check_cuda(tools: Path) -> None:
    toolkit = conda_record(tools, "cuda-version")["version"]
    if CUDA not in (None, toolkit.split(".")[0]):
        sys.exit(
            f"PyTorch {torch.__version__} has CUDA {torch.version.cuda}, but wheels are built with CUDA {toolkit}. "
            "Choose a TORCH with the same major version of CUDA, or install Pipewright from source."
        )


def build(tools: Path, build_folder: Path, output: Path) -> Path:
    """Returns a wheel that works only here, since it leads to its libraries by their full paths."""
    definitions = {
        "CMAKE_PREFIX_PATH": f"{tools};{sysconfig.get_path('platlib')}",
        "CMAKE_CXX_COMPILER": tools / "bin/clang++",
        "CMAKE_CXX_COMPILER_LAUNCHER": tools / "bin/ccache",
        "CMAKE_CUDA_COMPILER": tools / "bin/nvcc",
        "CMAKE_LINKER_TYPE": "LLD",
        # Debian's Python.h includes a header from /usr/include, where conda's compilers do not look.
        "CMAKE_CXX_FLAGS": f"-idirafter /usr/include -ffile-prefix-map={ROOT}/=",
        # In the old glibc that the wheel is linked against, these are still libraries of their own.
        "CMAKE_CXX_STANDARD_LIBRARIES": "-ldl -lpthread",
    }
    os.environ["CCACHE_SLOPPINESS"] = "pch_defines,time_macros,include_file_mtime,include_file_ctime"
    settings = [f"-Cbuild-dir={build_folder}", *(f"-Ccmake.define.{name}={to}" for name, to in definitions.items())]
    options = ["--verbose", "--no-deps", "--no-build-isolation", "--no-cache-dir", f"--wheel-dir={output}"]
    run("pip", "wheel", *options, *settings, ROOT)
    return only(output, "*.whl")


def repair(wheel: Path, output: Path, *options: str) -> Path:
    exclusions = [f"--exclude={library}" for library in PYTORCHS_LIBRARIES]
    run("auditwheel", "repair", f"--wheel-dir={output}", *exclusions, *options, wheel)
    return only(output, "*.whl")


def adapt_onednn(path: Path) -> None:
    library = lief.ELF.parse(path)
    # PyTorch exports templates of the oneDNN inside it, which is another version. Ours must keep to its own.
    library.add(lief.ELF.DynamicEntry(lief.ELF.DynamicEntry.TAG.SYMBOLIC, 0))
    # Only this function would need the libstdc++ of GCC 14. An earlier GCC calls std::terminate in its place.
    if symbol := library.get_dynamic_symbol("__cxa_call_terminate"):
        symbol.name = "_ZSt9terminatev"
        symbol.symbol_version.as_global()
        library.find_version_requirement("libstdc++.so.6").remove_aux_requirement("CXXABI_1.3.15")
    library.write(path)


def lead_to_pytorch(binary: Path, root: Path) -> None:
    """Lets a binary find the libraries of the PyTorch that is installed beside it."""
    folders = [os.path.relpath(root / folder, binary.parent) for folder in PYTORCHS_FOLDERS]
    run("patchelf", "--force-rpath", "--add-rpath", ":".join(f"$ORIGIN/{folder}" for folder in folders), binary)


def pin_pytorch(root: Path) -> None:
    requirement = f"torch=={importlib.metadata.version('torch')}"
    metadata = only(root, "*.dist-info/METADATA")
    metadata.write_bytes(re.sub(rb"(?m)(?<=^Requires-Dist: )torch\b.*", requirement.encode(), metadata.read_bytes()))
    # pipewright/_libtorch.py holds the installed PyTorch against this.
    record = {"version": torch.__version__, "cuda": CUDA, "folders": PYTORCHS_FOLDERS, "requirement": requirement}
    (root / "pipewright/wheel.json").write_text(json.dumps(record))


def add_licences(tools: Path, root: Path) -> None:
    for package in CARRIED_PACKAGES:
        licences = Path(conda_record(tools, package)["extracted_package_dir"], "info/licenses")
        if not licences.is_dir():
            sys.exit(f"The licence of {package} is gone from conda's cache. Delete {tools} and {tools}.done.")
        shutil.copytree(licences, only(root, "*.dist-info") / "licenses" / package)


def make_portable(wheel: Path, tools: Path, output: Path) -> Path:
    run("wheel", "unpack", f"--dest={output}", wheel)
    root = only(output, "*")
    package = root / "pipewright"
    # What serves C++ programs names folders of this machine, and `make package` is the way to get it.
    shutil.rmtree(package / "include")
    shutil.rmtree(only(package, "lib*/cmake"))
    adapt_onednn(only(root, "pipewright.libs/libdnnl*"))
    for binary in [*package.rglob("*.so"), package / "bin/pipewright"]:
        lead_to_pytorch(binary, root)
    pin_pytorch(root)
    add_licences(tools, root)
    run("wheel", "pack", f"--dest-dir={output}", root)
    return only(output, "*.whl")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tools", type=Path, help="the environment of third_party/environment-wheel.yml")
    parser.add_argument("build", type=Path, help="the folder for CMake, which later builds reuse")
    parser.add_argument("output", type=Path, help="the folder for the wheel")
    arguments = parser.parse_args()
    tools = arguments.tools.resolve()
    os.environ["PATH"] = f"{sysconfig.get_path('scripts')}:{tools}/bin:{os.environ['PATH']}"

    check_cuda(tools)
    with tempfile.TemporaryDirectory() as scratch:
        wheel = build(tools, arguments.build.resolve(), Path(scratch, "built"))
        wheel = repair(wheel, Path(scratch, "bundled"), "--no-update-tags", "--zip-compression-level=0")
        wheel = make_portable(wheel, tools, Path(scratch, "portable"))
        # This time there is nothing left to bundle. It gives the tag, and fails if the wheel does not deserve it.
        wheel = repair(wheel, Path(scratch, "tagged"), f"--plat={PLATFORM}")
        arguments.output.mkdir(parents=True, exist_ok=True)
        print(shutil.copy(wheel, arguments.output))


if __name__ == "__main__":
    main()
