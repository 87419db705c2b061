"""Fails if two C++ files define a type or an alias of the same name, outside anonymous namespaces.

Neither the compiler nor the linker reports that. The linker keeps one copy of each inline member, and runs it on
objects of the other type too. This relies on clang-format, which leaves only what is at namespace scope unindented.
"""

import collections
import re
import sys
from collections.abc import Iterator
from pathlib import Path

NAMESPACE = re.compile(r"(?:inline )?namespace ?([\w:]*) ?\{(?!.*\})")
NAMESPACE_END = re.compile(r"\}  // namespace")
DEFINITION = re.compile(r"(?:class|struct|union|enum(?: class)?|using) (?:\[\[.*\]\] )?([\w:]+)(?: final)?(?: [{:=]|$)")


def defined_types(source: str) -> Iterator[tuple[str, int]]:
    """Yields the qualified name and the line of each type that other files could name too."""
    namespaces: list[str] = []
    for number, line in enumerate(source.splitlines(), 1):
        if opened := NAMESPACE.match(line):
            namespaces.append(opened[1])
        elif NAMESPACE_END.match(line):
            namespaces.pop()
        elif (definition := DEFINITION.match(line)) and all(namespaces):
            yield "::".join([*namespaces, definition[1]]), number


def main(files: list[str]) -> int:
    places = collections.defaultdict(list)
    for file in files:
        for name, line in defined_types(Path(file).read_text()):
            places[name].append(f"{file}:{line}")
    repeated = {name: found for name, found in places.items() if len(found) > 1}
    for name, found in repeated.items():
        print(f"{name} is defined in {' and '.join(found)}. Rename one, or put it in an anonymous namespace.")
    return 1 if repeated else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
