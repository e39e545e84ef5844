"""Workloads in TOML: optional ``[defaults]``, and a ``[[conv]]`` table for each layer."""

import codecs
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from convtune.errors import ArgumentError, suggestion
from convtune.units import format_size
from convtune.workloads.layer import checked

LARGEST_FILE = 16 * 2**20
_TABLES = ("defaults", "conv")


def read_text(path: Path) -> str:
    """Read UTF-8 or, after its byte order mark, UTF-16, with any line ends."""
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise ArgumentError(f"{path} cannot be read: {error.strerror}") from None
    if len(data) > LARGEST_FILE:
        raise ArgumentError(
            f"{path} is larger than {format_size(LARGEST_FILE)}, the most a workload may be"
        )
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ArgumentError(
            f"{path}, line {line}: this is not UTF-8 text; save the file as UTF-8"
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each layer's place, for messages, and its checked fields with the defaults."""
    text = read_text(path)
    try:
        document = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"{path} is not valid TOML: {error}") from None
    for key in document:
        if key not in _TABLES:
            raise ArgumentError(
                f"{path}: {key!r} is not a table of a workload; {suggestion(key, _TABLES)}"
            )
    layers = document.get("conv")
    if not isinstance(layers, list) or not layers:
        raise ArgumentError(f"{path} has no layers; begin each with [[conv]], in double brackets")
    defaults = _fields(document.get("defaults", {}), f"{path}, [defaults]")
    for number, table in enumerate(layers, 1):
        name = table.get("name") if isinstance(table, dict) else None
        place = f"{path}, layer {number}" + (f" ({name})" if name else "")
        yield place, {"name": f"layer {number}"} | defaults | _fields(table, place)


def _fields(table: Any, place: str) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise ArgumentError(f"{place} is {table!r}; expected a table of keys")
    try:
        return checked(table)
    except ArgumentError as error:
        raise ArgumentError(f"{place}: {error}") from None
