import json
import os
from collections.abc import Mapping

from pipewright import _C


class Config(_C.Config):
    """How a model is spread over the ranks of a job: from text in any spelling, or from a mapping; then keywords."""

    def __init__(self, fields: "Config | Mapping[str, object] | str" = "", /, **more: object) -> None:
        if isinstance(fields, Mapping):
            more = {**fields, **more}
            fields = ""
        text = fields if isinstance(fields, str) else fields.to_string()
        super().__init__(text or json.dumps(more, default=os.fspath))
        for key, value in more.items() if text else ():
            self.set(key, value)

    def set(self, key: str, value: object) -> "Config":
        """Replaces a value, or adds pins. None changes nothing."""
        if isinstance(value, list | tuple):
            for item in value:
                self.set(key, item)
        elif isinstance(value, Mapping):
            super().set(key, f"{value.get('module', '')}:{value.get('partition', '')}")
        elif value is not None:
            super().set(key, str(value))
        return self

    def __repr__(self) -> str:
        return f"Config({self.to_string()!r})"


def parse_config(text: str) -> Config:
    return Config(text)


def load_config(file: str | os.PathLike[str]) -> Config:
    return Config(_C.load_config(file))
