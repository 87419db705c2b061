"""The entry to the `pipewright` command. It is outside the package, so that it can say why that fails to load."""

import sys


def main() -> None:
    try:
        from pipewright import _command
    except ImportError as error:
        sys.exit(f"pipewright: {error}")
    _command.main()
