"""Reads the locality of devices from sysfs."""

from pathlib import Path

SYSFS = Path("/sys")


def cores_near_interface(name: str, sysfs: Path = SYSFS) -> list[int]:
    return cores_in(sysfs / "class/net" / Path(name).name / "device/local_cpulist")


def cores_in(file: Path) -> list[int]:
    """Parses a CPU list such as 0-3,8-11. Returns no cores if the file is missing."""
    spans = (span.partition("-") for span in read(file).split(",") if span)
    return [core for first, _, last in spans for core in range(int(first), int(last or first) + 1)]


def read(file: Path) -> str:
    """Returns "" if the file is missing or unreadable, as many are for one device or another."""
    try:
        return file.read_text().strip()
    except (OSError, ValueError):
        return ""
