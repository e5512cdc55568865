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
    nbytes = _quantity(value, _BYTE_UNITS, '4194304, "4MiB" or "4 MB"')
    if re.fullmatch(r"\s*\d+\.\d+\s*[bB]?\s*", str(value)) and (
        nbytes % 1 or isinstance(value, str)
    ):
        raise ValueError("expected whole bytes, or a unit such as MiB")  # 4.096 may mean 4096
    return round(nbytes)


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


def _count(value: object) -> int:
    if not re.fullmatch(r"\s*0*[1-9]\d{0,8}\s*", str(value)):
        raise ValueError("expected a whole number from 1 up")
    return int(str(value))


def _segment(value: object) -> int:
    nbytes = parse_bytes(value)
    if not 2**10 <= nbytes <= 2**24:
        raise ValueError("expected from 1 KiB to 16 MiB")
    return nbytes - nbytes % 64


def _up_to_16_mib(value: object) -> int:
    if parse_bytes(value) > 2**24:
        raise ValueError("expected at most 16 MiB")
    return parse_bytes(value)


def _ports(value: object) -> tuple[int, int]:
    ends = re.fullmatch(r"\s*(\d{4,5})\s*[-\u2013]\s*(\d{4,5})\s*", str(value))
    if not ends or not 1024 <= int(ends[1]) < int(ends[2]) < 65535:
        raise ValueError('expected a range from 1024 to 65534, such as "61000-61999"')
    return int(ends[1]), int(ends[2])


def _name(value: object) -> str:
    return _text(value).lower().replace("-", "_")


def _paths(value: object) -> tuple[str, ...]:
    return tuple(map(_text, value if isinstance(value, list | tuple) else [value]))


def _tables(value: object) -> list[Mapping[str, object]]:
    tables: Any = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(table, Mapping) for table in tables):
        raise ValueError("expected [[rule]] tables")
    return list(tables)


def _setting(default: Any, parse: Callable[[object], object], variable: str = "") -> Any:
    return field(default=default, metadata={"parse": parse, "variable": variable})


@dataclass(frozen=True)
class Rule:
    """Settings for the operations that it matches. Ranges include both ends."""

    #: Where it was written, for messages.
    source: str = field(compare=False)
    collective: str | None = _setting(None, _name)
    min_size: int = _setting(0, parse_bytes)
    max_size: int | None = _setting(None, parse_bytes)
    min_ranks: int = _setting(1, _count)
    max_ranks: int | None = _setting(None, _count)
    algorithm: str | None = _setting(None, _text)
    segment: int | None = _setting(None, _segment)
    window: int | None = _setting(None, _count)
    rails: tuple[str, ...] | None = _setting(None, _names)

    def __post_init__(self) -> None:
        for what in ("size", "ranks"):
            low, high = getattr(self, f"min_{what}"), getattr(self, f"max_{what}")
            if high is not None and low > high:
                raise ConfigError(f"{self.source}: min_{what} is more than max_{what}")

    def matches(self, collective: str, nbytes: int, ranks: int) -> bool:
        return (
            self.collective in (None, collective)
            and self.min_size <= nbytes <= (nbytes if self.max_size is None else self.max_size)
            and self.min_ranks <= ranks <= (self.max_ranks or ranks)
        )


@dataclass(frozen=True)
class Config:
    """docs/configuration.md describes each setting."""

    rails: tuple[str, ...] | None = _setting(None, _names, "BPCM_RAILS")
    ports: tuple[int, int] = _setting((61000, 61999), _ports)
    management_fallback: bool = _setting(True, _flag)
    socket: str = _setting(DEFAULT_SOCKET, _text, "BPCM_SOCKET")
    node: str | None = _setting(None, _text, "BPCM_NODE")
    timeout: float = _setting(1800.0, _positive_seconds, "BPCM_TIMEOUT")
    startup_timeout: float = _setting(300.0, _positive_seconds, "BPCM_STARTUP_TIMEOUT")
    stall_warning: float = _setting(60.0, _positive_seconds)
    spin: float = _setting(200e-6, _seconds)
    rdma: bool = _setting(True, _flag, "BPCM_RDMA")
    ucx: str | None = _setting(None, _text, "BPCM_UCX")
    cuda_ipc: bool = _setting(True, _flag)
    gpudirect: bool = _setting(True, _flag)
    gpu_paths_from: int = _setting(2 * 2**20, _up_to_16_mib)
    plugins: tuple[str, ...] = _setting((), _paths)
    #: Those of later sources come first.
    rule: tuple[Rule, ...] = _setting((), _tables)


def load_config(file: str | os.PathLike[str] | None = None, **arguments: object) -> Config:
    """`file` takes the place of BPCM_CONFIG. Arguments that are None are left out."""
    sources = [read_file(SYSTEM_FILE)] if SYSTEM_FILE.exists() else []
    if file := file or os.environ.get("BPCM_CONFIG"):
        sources.append(read_file(Path(file)))
    for setting in fields(Config):
        variable = setting.metadata["variable"]
        if text := os.environ.get(variable, "").strip():
            sources.append(_parse(Config, {setting.name: text}, variable))
    given = {name: value for name, value in arguments.items() if value is not None}
    sources.append(_settings(given, "arguments", Path.cwd()))
    values: dict[str, Any] = {}
    for source in sources:
        lists = {key: source.get(key, ()) + values.get(key, ()) for key in ("plugins", "rule")}
        values |= source | lists
    return Config(**values)


def read_file(path: Path) -> dict[str, Any]:
    try:
        with path.expanduser().open(encoding="utf-8-sig") as file:
            text = file.read(LARGEST_FILE + 1)
        if len(text) > LARGEST_FILE:
            raise ConfigError(f"{path}: a config file may have at most 1 MiB")
        return _settings(tomllib.loads(text), str(path), path.expanduser().parent)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path}: save it as UTF-8 ({error})") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ConfigError(f"{path}: not valid TOML: {error}") from None


def _settings(table: Mapping[str, object], source: str, folder: Path) -> dict[str, Any]:
    values = _parse(Config, table, source)
    plugins = (folder / os.path.expanduser(path) for path in values.get("plugins", ()))
    values["plugins"] = tuple(str(path.resolve()) for path in plugins)
    places = ((f"{source}, rule {n}", rule) for n, rule in enumerate(values.get("rule", ()), 1))
    values["rule"] = tuple(Rule(place, **_parse(Rule, rule, place)) for place, rule in places)
    return values


def _parse(schema: type, table: Mapping[str, object], source: str) -> dict[str, Any]:
    parsers = {
        setting.name: setting.metadata["parse"] for setting in fields(schema) if setting.metadata
    }
    values = {}
    for key, value in table.items():
        if key not in parsers and schema is Rule and hasattr(Config, key):
            raise ConfigError(f"{source}: {key} is no rule's key; move it above the first [[rule]]")
        if key not in parsers:
            raise ConfigError(f"{source}: unknown key {key!r}; {suggest(key, parsers)}")
        try:
            values[key] = parsers[key](value)
        except ValueError as error:
            raise ConfigError(f"{source}: {key} = {value!r}: {error}") from None
    return values
