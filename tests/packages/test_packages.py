"""Every way to get Pipewright trains from outside the checkout. The git URL gives what is committed."""

import os
import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest

from tests.jobs import BUILD, ROOT, run, succeed

ENVIRONMENT = ROOT / ".deps/env"
OBJDUMP = ENVIRONMENT / "bin/objdump"
AN_HOUR = 3600
PRINT_REQUIREMENTS = "import importlib.metadata; print(importlib.metadata.requires('pipewright'))"
FETCH = f"""include(FetchContent)
FetchContent_Declare(pipewright GIT_REPOSITORY {ROOT.as_uri()} GIT_TAG origin/HEAD)
FetchContent_MakeAvailable(pipewright)"""


@pytest.fixture(autouse=True)
def outside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)


def build_quickstart(folder, finding, prefix):
    shutil.copy(ROOT / "examples/quickstart.cc", folder)
    project = (ROOT / "tests/install/consumer/CMakeLists.txt").read_text()
    (folder / "CMakeLists.txt").write_text(project.replace("find_package(pipewright REQUIRED)", finding))
    succeed("cmake", "-GNinja", "-Bbuild", f"-DCMAKE_PREFIX_PATH={prefix}", "-DCMAKE_CXX_COMPILER=clang++")
    succeed("cmake", "--build", "build", "--parallel", os.process_cpu_count(), seconds=AN_HOUR)


def assert_quickstart_learns(command):
    assert "step 100: loss 0." in succeed(command, "launch", "-n=2", "build/quickstart").out


def assert_program_learns():
    shutil.copy(ROOT / "tests/python/program.py", ".")
    losses = succeed("venv/bin/pipewright", "launch", "-n=2", "venv/bin/python", "program.py").losses
    assert len(losses) == 3
    assert losses[-1] < losses[0]


def plain_python():
    """Returns the interpreter that PYTHON names, or else python3, from outside any conda environment."""
    folders = [folder for folder in os.get_exec_path() if not Path(folder, "../conda-meta").is_dir()]
    python = os.environ.get("PYTHON", "python3")
    return succeed("env", python, "-c", "import sys; print(sys.executable)", PATH=os.pathsep.join(folders)).out.strip()


def assert_wheel_stands_alone(venv):
    (package,) = venv.glob("lib/*/site-packages/pipewright")
    carried = list(package.parent.glob("pipewright.libs/*"))
    assert not [library for library in carried if re.match("lib(torch|c10|cu|nv|[gi]?omp|stdc)", library.name)]
    for binary in [package / "bin/pipewright", *package.rglob("*.so"), *carried]:
        for paths in re.findall(r"R(?:UN)?PATH +(.*)", succeed(OBJDUMP, "-p", binary).out):
            assert all(path.startswith("$ORIGIN") for path in paths.split(":")), binary

    maps = succeed("venv/bin/python", "-c", "import pipewright; print(open('/proc/self/maps').read())").out
    for listing in maps, succeed(package / "bin/pipewright", LD_TRACE_LOADED_OBJECTS=1).out:
        loaded = {Path(path).resolve() for path in re.findall(r" (/\S+\.so\S*)", listing)}
        assert not [path for path in loaded if path.is_relative_to(ROOT) or path.is_relative_to(ENVIRONMENT.resolve())]
        assert [path.parent for path in loaded if re.match("lib[gi]?omp", path.name)] == [package.parent / "torch/lib"]


def assert_one_command_fine_tunes():
    flags = ["-n=2", "--model=HuggingFaceTB/SmolLM2-135M-Instruct", "--steps=15", "--batch-size=4", "--output=tuned"]
    out = succeed("pipewright", "train", *flags, "--data", shutil.copy(ROOT / "README.md", "."), seconds=AN_HOUR).out
    first, last = map(float, re.search(r"first loss (\S+), last loss (\S+)", out).groups())
    assert last < first
    assert out.partition("sample:")[2].strip()
    succeed("python", "-c", "import transformers; transformers.AutoModelForCausalLM.from_pretrained('tuned')")


def assert_another_torch_is_named(venv):
    (version,) = venv.glob("lib/*/site-packages/torch/version.py")
    original = version.read_text()
    built = runpy.run_path(version)["__version__"]
    release = built.partition("+")[0]
    assert f"'torch=={release}'" in succeed("venv/bin/python", "-c", PRINT_REQUIREMENTS).out

    for other in "2.9.1+cu130", f"{release}+cpu":
        version.write_text(f"{original}\n__version__ = {other!r}\ncuda = {'13.0' if '+cu' in other else None!r}\n")
        imported, command = run("venv/bin/python", "-c", "import pipewright"), run("venv/bin/pipewright", "env")
        assert imported.status == command.status == 1
        message = imported.err.splitlines()[-1].removeprefix("ImportError: ")
        assert f"built against PyTorch {built}, but PyTorch {other} is installed" in message
        assert f"pip install torch=={release}" in message
        assert command.last_words == f"pipewright: {message}\n"
        assert "Traceback" not in command.err


def test_archive(tmp_path):
    succeed("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", "made")
    shutil.unpack_archive(next(tmp_path.glob("made/*.tar.gz")), "unpacked é", filter="data")
    (prefix,) = (tmp_path / "unpacked é").iterdir()
    build_quickstart(tmp_path, "find_package(pipewright REQUIRED)", prefix)
    assert_quickstart_learns(prefix / "bin/pipewright")


def test_fetch_content(tmp_path):
    build_quickstart(tmp_path, FETCH, ENVIRONMENT)
    assert_quickstart_learns("build/_deps/pipewright-build/bin/pipewright")


def test_wheel(tmp_path, monkeypatch):
    python = plain_python()
    succeed("make", "-C", ROOT, "wheel", f"PYTHON={python}", seconds=AN_HOUR)
    wheel = max(ROOT.glob("dist/*manylinux*.whl"), key=os.path.getmtime)

    monkeypatch.setenv("PATH", str(tmp_path / "venv/bin"))
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    succeed(python, "-m", "venv", "venv")
    succeed("pip", "install", "--only-binary=:all:", "--no-compile", f"{wheel}[transformers]", seconds=AN_HOUR)
    assert_program_learns()
    assert_one_command_fine_tunes()
    assert "NCCL" in succeed("pipewright", "env").out
    assert_wheel_stands_alone(tmp_path / "venv")
    assert_another_torch_is_named(tmp_path / "venv")
    shutil.rmtree("venv")  # It takes gigabytes, and pytest keeps the folders of its last runs.


def test_pip_from_git():
    succeed(sys.executable, "-m", "venv", "--system-site-packages", "venv")
    succeed("venv/bin/pip", "install", f"git+{ROOT.as_uri()}", seconds=AN_HOUR)
    assert_program_learns()
