"""Workload files as text, and the places in them that messages point to."""

import codecs
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from convtune.errors import ArgumentError
from convtune.units import format_size

LARGEST_FILE = 32 * 2**20
LARGEST_TEXT = 4 * 2**20  # of layers; a parser may need a hundred times that
LARGEST_YAML = 2**20  # its parser is slow
_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


class Fields(NamedTuple):
    """A layer's checked keys, with where it stands."""

    place: str
    values: Mapping[str, Any]


def shipped() -> dict[str, Path]:
    """Return the networks that come with convtune: in the wheel, or beside it in a checkout."""
    package = Path(__file__).parent.parent
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def check_size(path: Path, size: int, most: int) -> None:
    if size > most:
        raise ArgumentError(f"{path} is larger than {format_size(most)}, the most for its kind")


def read_bytes(path: Path, most: int) -> bytes:
    try:
        with path.open("rb") as file:
            check_size(path, path.stat().st_size, most)
            data = b"".join(_pieces(file, most))
    except OSError as error:
        raise ArgumentError(f"{path} cannot be read: {error.strerror}") from None
    check_size(path, len(data), most)
    return data


def _pieces(file: BinaryIO, most: int) -> Iterator[bytes]:
    """A pipe has no size, and may have no end."""
    while most >= 0 and (piece := file.read(2**24)):
        most -= len(piece)
        yield piece


def read_text(path: Path, any_encoding: bool = False) -> str:
    """Read UTF-8 or UTF-16 with any line ends. ``any_encoding`` also takes a spreadsheet's own."""
    data = read_bytes(path, LARGEST_FILE)
    try:
        text = data.decode(_encoding(data))
    except UnicodeDecodeError as error:
        if not any_encoding or b"\0" in data:
            line = data.count(b"\n", 0, error.start) + 1
            raise ArgumentError(
                f"{path}, line {line}: this is not UTF-8 text; save it as UTF-8"
            ) from None
        text = data.decode("cp1252", errors="replace")
    text = text.lstrip("\ufeff").rstrip("\x1a").replace("\xa0", " ")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _encoding(data: bytes) -> str:
    for marks, encoding in _MARKS:
        if data.startswith(marks):
            return encoding
    if len(data) >= 2 and (data[0] == 0) != (data[1] == 0):
        return "utf-16-le" if data[0] else "utf-16-be"
    return "utf-8"
