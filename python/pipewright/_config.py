import json
import os
from collections.abc import Mapping

from pipewright import _C


class Config(_C.Config):
    """How a model is spread over the ranks of a job: from text in any spelling, or from a mapping; then keywords."""

    def __init__(self, fields: "Config | Mapping[str, object] | str" = "", /, **more: object) -> None:
        if isinstance(fields, os.PathLike):
            raise TypeError(f"{fields} is a path. Read a config file with load_config.")
        if isinstance(fields, Mapping):
            fields = json.dumps(dict(fields), default=str, ensure_ascii=False)
        super().__init__(fields if isinstance(fields, str) else fields.to_string())
        for key, value in more.items():
            self.set(key, value)

    def set(self, key: str, value: object) -> "Config":
        """Replaces a value, or adds pins. None changes nothing."""
        if isinstance(value, list | tuple) and key.lower() == "assign":
            for pin in value:
                self.set(key, pin)
        elif isinstance(value, list | tuple):
            super().set(key, "+".join(map(str, value)))
        elif isinstance(value, Mapping):
            super().set(key, f"{value.get('module', '')}:{value.get('partition', '')}")
        elif value is not None:
            super().set(key, str(value))
        return self

    def __repr__(self) -> str:
        return f"Config({self.to_string()!r})"


def settings_of(config: Config, *, resolved_for_ranks: int | None = None) -> dict[str, str]:
    """The fields that are set, apart from paths. Resolving gives the others their defaults."""
    if resolved_for_ranks is not None:
        config = Config(config._resolve(resolved_for_ranks))
    return dict(setting.partition("=")[::2] for setting in config._settings().split(",") if setting)


def config_from(file_or_settings: str) -> Config:
    """As a flag or a variable gives it. Settings have an equals sign or a colon, which few paths do."""
    is_file = os.path.isfile(file_or_settings) or not set(file_or_settings) & set("=:{")  # noqa: PTH113 - it takes any text
    return load_config(file_or_settings) if is_file and file_or_settings.strip() else Config(file_or_settings)


def parse_config(text: str) -> Config:
    return Config(text)


def load_config(file: str | os.PathLike[str]) -> Config:
    return Config(_C.load_config(file))
