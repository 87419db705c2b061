"""Every way to get Pipewright trains from outside the checkout. The git URL gives what is committed."""

import os
import shutil
import sys

import pytest

from tests.jobs import BUILD, ROOT, succeed

ENVIRONMENT = ROOT / ".deps/env"
AN_HOUR = 3600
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


def install_and_train(requirement):
    succeed(sys.executable, "-m", "venv", "--system-site-packages", "venv")
    succeed("venv/bin/pip", "install", requirement, seconds=AN_HOUR)
    shutil.copy(ROOT / "tests/python/program.py", ".")
    losses = succeed("venv/bin/pipewright", "launch", "-n=2", "venv/bin/python", "program.py").losses
    assert len(losses) == 3
    assert losses[-1] < losses[0]


def test_archive(tmp_path):
    succeed("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", "made")
    shutil.unpack_archive(next(tmp_path.glob("made/*.tar.gz")), "unpacked é", filter="data")
    (prefix,) = (tmp_path / "unpacked é").iterdir()
    build_quickstart(tmp_path, "find_package(pipewright REQUIRED)", prefix)
    assert_quickstart_learns(prefix / "bin/pipewright")


def test_fetch_content(tmp_path):
    build_quickstart(tmp_path, FETCH, ENVIRONMENT)
    assert_quickstart_learns("build/_deps/pipewright-build/bin/pipewright")


def test_wheel(tmp_path):
    succeed(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT, seconds=AN_HOUR)
    install_and_train(next(tmp_path.glob("*.whl")))


def test_pip_from_git():
    install_and_train(f"git+{ROOT.as_uri()}")
