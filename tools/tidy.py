"""Runs clang-tidy on the sources that have changed since they last passed.

tidy-passed.txt records each pass as a digest of all that decides it: the source, the project's headers that it
includes, its flags, the config, and the versions that the environment files pin. The record is committed, so that a
fresh clone checks only what is new.
"""

import argparse
import concurrent.futures
import dataclasses
import hashlib
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
RECORD = ROOT / "tools/tidy-passed.txt"
INCLUDE = re.compile(r'^\s*#\s*include\s*[<"]([^>"]+)[>"]|^import "([^"]+)";', re.MULTILINE)
PCH = re.compile(r"pipewright_pch_(\w+)\.dir")
FLAG = re.compile(r"(?<= )-(?:D|W|f|std=)\S+")
PIN = re.compile(r"(?:libtorch|clang-tools)=\S+")


@dataclasses.dataclass(frozen=True)
class Unit:
    source: Path
    command: str
    build: Path

    @property
    def name(self) -> str:
        return str(self.source.relative_to(ROOT))

    def project_files(self) -> set[Path]:
        """The source and what it includes, directly or not. An #if is taken to be true.

        A generated header counts as its .proto file, so the version of protoc does not matter.
        """
        pending = [self.source, *(ROOT / f"cmake/pch/{name}.h" for name in PCH.findall(self.command))]
        found = set()
        while pending:
            file = pending.pop().resolve()
            if file not in found and file.is_file():
                found.add(file)
                names = ["".join(match).replace(".pb.h", ".proto") for match in INCLUDE.findall(file.read_text())]
                folders = (file.parent, ROOT, ROOT / "include", ROOT / "third_party/gloo")
                pending += [folder / name for name in names for folder in folders]
        return found

    def digest(self) -> str:
        """Is the same in every clone."""
        configs = [folder / ".clang-tidy" for folder in self.source.parents if folder.is_relative_to(ROOT)]
        files = self.project_files() | {config for config in configs if config.exists()}
        flags = FLAG.findall(self.command.replace(str(self.build), "$BUILD").replace(str(ROOT), "$ROOT"))
        pins = PIN.findall((ROOT / "third_party/environment-dev.yml").read_text())
        parts = [*pins, *flags, *(f"{file.relative_to(ROOT)}\n{file.read_text()}" for file in files)]
        return hashlib.sha256("\0".join(sorted(parts)).encode()).hexdigest()[:16]

    def check(self) -> bool:
        begin = time.monotonic()
        run = subprocess.run(["clang-tidy", "--quiet", "-p", self.build, self.source], capture_output=True, text=True)
        findings = f"\n{run.stdout}{run.stderr}" if run.returncode != 0 else ""
        print(f"{self.name}: {time.monotonic() - begin:.0f} s{findings}", flush=True)
        return run.returncode == 0


def read_units(build: Path) -> list[Unit]:
    """Returns all that the build compiles, but for what it generates."""
    commands = {
        Path(item["file"]): item["command"] for item in json.loads((build / "compile_commands.json").read_text())
    }
    return [Unit(source, command, build) for source, command in commands.items() if not source.is_relative_to(build)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, default=[ROOT], help="files or folders (default: all)")
    parser.add_argument("--all", action="store_true", help="also check what has passed as it is")
    parser.add_argument("--build", type=Path, default=ROOT / "build/default", help="the CMake build folder")
    parser.add_argument("--jobs", type=int, default=os.process_cpu_count())
    args = parser.parse_args()

    if not (args.build / "compile_commands.json").exists():
        parser.error(f"{args.build} has no compile_commands.json. `make lint` configures the build first.")
    paths = [path.resolve() for path in args.paths]
    units = [unit for unit in read_units(args.build.resolve()) if any(map(unit.source.is_relative_to, paths))]
    if not units:
        parser.error(f"the build compiles nothing in {', '.join(map(str, paths))}")

    lines = map(str.split, RECORD.read_text().splitlines())
    passed = {name: digest for name, digest in lines if (ROOT / name).exists()}
    digests = {unit: unit.digest() for unit in units}
    stale = [unit for unit in units if args.all or passed.get(unit.name) != digests[unit]]
    failures = 0
    with concurrent.futures.ThreadPoolExecutor(args.jobs) as pool:
        for unit, is_clean in zip(stale, pool.map(Unit.check, stale), strict=True):
            failures += not is_clean
            passed.pop(unit.name, None)
            # A file that was edited meanwhile may have been checked in either form.
            if is_clean and unit.digest() == digests[unit]:
                passed[unit.name] = digests[unit]
            RECORD.write_text("".join(f"{name} {digest}\n" for name, digest in sorted(passed.items())))
    print(f"clang-tidy: {len(units)} files, {len(units) - len(stale)} unchanged since they passed, {failures} failed")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
