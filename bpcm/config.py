"""Settings: /etc/bpcm/bpcm.toml, then BPCM_CONFIG, then the environment, then arguments."""

import os
import re
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from bpcm.errors import ConfigError, suggest

SYSTEM_FILE = Path("/etc/bpcm/bpcm.toml")
DEFAULT_SOCKET = "/run/bpcm/bpcm.sock"
LARGEST_FILE = 1024 * 1024

_BYTE_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_TIME_UNITS = {"": 1, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "min": 60, "h": 3600}


def _quantity(value: object, units: Mapping[str, float], example: str) -> float:
    match = re.fullmatch(r"\s*(\d[\d_]*\.?\d*(?:e[-+]?\d+)?)\s*([^\d\s]*)\s*", str(value).lower())
    if not match or match[2] not in units or float(match[1]) > 2**62:
        raise ValueError(f"expected something like {example}")
    return float(match[1]) * units[match[2]]


def parse_bytes(value: object) -> int:
    """4 MB is 4,000,000 bytes; 4 MiB and 4M are 4,194,304."""
    return round(_quantity(value, _BYTE_UNITS, '4194304, "4MiB" or "4 MB"'))


def _seconds(value: object) -> float:
    return _quantity(value, _TIME_UNITS, '30, "30s" or "10 min"')


def _positive_seconds(value: object) -> float:
    if not _seconds(value):
        raise ValueError("expected more than zero")
    return _seconds(value)


def _text(value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not str(value).strip():
        raise ValueError("expected text in quotes")
    return str(value).strip()


def _names(value: object) -> tuple[str, ...]:
    if isinstance(value, str):
        value = [value]
    if not isinstance(value, list | tuple) or not all(isinstance(name, str) for name in value):
        raise ValueError('expected a list such as ["eth1", "eth2"]')
    return tuple(dict.fromkeys(" ".join(value).replace(",", " ").split()))


def _flag(value: object) -> bool:
    if str(value).strip().lower() not in ("true", "false"):
        raise ValueError("expected true or false")
    return str(value).strip().lower() == "true"


def _setting(default: Any, parse: Callable[[object], object], variable: str = "") -> Any:
    return field(default=default, metadata={"parse": parse, "variable": variable})


@dataclass(frozen=True)
class Config:
    """docs/configuration.md describes each setting."""

    rails: tuple[str, ...] | None = _setting(None, _names, "BPCM_RAILS")
    management_fallback: bool = _setting(True, _flag)
    socket: str = _setting(DEFAULT_SOCKET, _text, "BPCM_SOCKET")
    node: str | None = _setting(None, _text, "BPCM_NODE")
    timeout: float = _setting(600.0, _positive_seconds, "BPCM_TIMEOUT")
    startup_timeout: float = _setting(300.0, _positive_seconds, "BPCM_STARTUP_TIMEOUT")
    stall_warning: float = _setting(60.0, _positive_seconds)
    spin: float = _setting(200e-6, _seconds)


def load_config(file: str | os.PathLike[str] | None = None, **arguments: object) -> Config:
    """`file` takes the place of BPCM_CONFIG. Arguments that are None are left out."""
    values: dict[str, Any] = {}
    if SYSTEM_FILE.exists():
        values |= read_file(SYSTEM_FILE)
    if file := file or os.environ.get("BPCM_CONFIG"):
        values |= read_file(Path(file))
    for setting in fields(Config):
        variable = setting.metadata["variable"]
        if text := os.environ.get(variable, "").strip():
            values |= _parse(Config, {setting.name: text}, variable)
    given = {name: value for name, value in arguments.items() if value is not None}
    return Config(**values | _parse(Config, given, "arguments"))


def read_file(path: Path) -> dict[str, Any]:
    try:
        with path.expanduser().open(encoding="utf-8-sig") as file:
            text = file.read(LARGEST_FILE + 1)
        if len(text) > LARGEST_FILE:
            raise ConfigError(f"{path}: a config file may have at most 1 MiB")
        return _parse(Config, tomllib.loads(text), str(path))
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path}: save it as UTF-8 ({error})") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ConfigError(f"{path}: not valid TOML: {error}") from None


def _parse(schema: type, table: Mapping[str, object], source: str) -> dict[str, Any]:
    parsers = {setting.name: setting.metadata["parse"] for setting in fields(schema)}
    values = {}
    for key, value in table.items():
        if key not in parsers:
            raise ConfigError(f"{source}: unknown key {key!r}; {suggest(key, parsers)}")
        try:
            values[key] = parsers[key](value)
        except ValueError as error:
            raise ConfigError(f"{source}: {key} = {value!r}: {error}") from None
    return values
