"""Runs clang-tidy on the project's sources, and skips those that have passed before.

A pass is remembered under a digest of all that decides it: the source, the project's headers that it includes, its
flags, the config and the installed packages. Paths count from the checkout's root, so another clone finds it too.
"""

import argparse
import concurrent.futures
import dataclasses
import functools
import hashlib
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pipewright" / "clang-tidy"
INCLUDE = re.compile(r'^\s*#\s*include\s*[<"]([^>"]+)[>"]', re.MULTILINE)
PCH = re.compile(r"pipewright_pch_(\w+)\.dir")
SEARCH_FOLDER = re.compile(r"(?:-I|-isystem )(\S+)")


@functools.cache
def toolchain() -> str:
    """Stands for clang-tidy and for every header from outside the project."""
    packages = sorted(file.name for file in (ROOT / ".deps/env/conda-meta").glob("*.json"))
    version = subprocess.run(["clang-tidy", "--version"], capture_output=True, text=True, check=True).stdout
    return "\n".join([*re.findall(r"version \S+", version), *packages])


@dataclasses.dataclass(frozen=True)
class Unit:
    source: Path
    command: str
    build: Path

    def project_files(self) -> set[Path]:
        """The source and what it includes, directly or not. An #if is taken to be true."""
        folders = [Path(folder) for folder in SEARCH_FOLDER.findall(self.command)]
        folders = [folder for folder in folders if not folder.is_relative_to(ROOT / ".deps")]
        pending = [self.source, *(ROOT / f"cmake/pch/{name}.h" for name in PCH.findall(self.command))]
        found = set()
        while pending:
            file = pending.pop().resolve()
            if file not in found and file.is_file():
                found.add(file)
                names = INCLUDE.findall(file.read_text())
                pending += [folder / name for name in names for folder in (file.parent, *folders)]
        return found

    def stamp(self) -> Path:
        """The file whose existence says that this unit, as it is now, has passed."""
        configs = [folder / ".clang-tidy" for folder in self.source.parents if folder.is_relative_to(ROOT)]
        files = self.project_files() | {config for config in configs if config.exists()}
        parts = [toolchain(), self.command, *(f"{file}\n{file.read_text()}" for file in files)]
        portable = sorted(part.replace(str(self.build), "$BUILD").replace(str(ROOT), "$ROOT") for part in parts)
        return CACHE / hashlib.sha256("\0".join(portable).encode()).hexdigest()

    def check(self) -> bool:
        stamp = self.stamp()
        begin = time.monotonic()
        run = subprocess.run(["clang-tidy", "--quiet", "-p", self.build, self.source], capture_output=True, text=True)
        passed = run.returncode == 0
        if passed and stamp == self.stamp():  # or else it was edited meanwhile
            stamp.touch()
        findings = "" if passed else f"\n{run.stdout}{run.stderr}"
        print(f"{self.source.relative_to(ROOT)}: {time.monotonic() - begin:.0f} s{findings}", flush=True)
        return passed


def read_units(build: Path) -> list[Unit]:
    """All that the build compiles, but for what it generates."""
    commands = {
        Path(item["file"]): item["command"] for item in json.loads((build / "compile_commands.json").read_text())
    }
    return [Unit(source, command, build) for source, command in commands.items() if not source.is_relative_to(build)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, default=[ROOT], help="files or folders (default: all)")
    parser.add_argument("--build", type=Path, default=ROOT / "build/default", help="the CMake build folder")
    parser.add_argument("--jobs", type=int, default=os.process_cpu_count())
    args = parser.parse_args()

    if not (args.build / "compile_commands.json").exists():
        parser.error(f"{args.build} has no compile_commands.json. `make lint` configures the build first.")
    paths = [path.resolve() for path in args.paths]
    units = [unit for unit in read_units(args.build.resolve()) if any(map(unit.source.is_relative_to, paths))]
    if not units:
        parser.error(f"the build compiles nothing in {', '.join(map(str, paths))}")

    CACHE.mkdir(parents=True, exist_ok=True)
    stale = [unit for unit in units if not unit.stamp().exists()]
    with concurrent.futures.ThreadPoolExecutor(args.jobs) as pool:
        failures = list(pool.map(Unit.check, stale)).count(False)
    print(f"clang-tidy: {len(units)} files, {len(units) - len(stale)} unchanged since they passed, {failures} failed")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
