"""The items of the setting ``exclude``: which candidates an item covers, and whether any can exist.

One value of ``exclude`` serves a mixed fleet, so an item is checked against the names of every back
end, installed here or not. tests/core/test_exclusion.py keeps this list equal to the back ends'.
"""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import cache, lru_cache
from itertools import product
from string import ascii_letters, digits

from convtune.errors import ArgumentError, suggestion

NOTES = (
    *("fft", "winograd", "nondeterministic", "tensor_core", "strict_nan_prop"),
    *("down_convert_inputs", "reduced_precision_reduction"),
    *("winograd_tile_4x4", "winograd_tile_6x6", "winograd_tile_13x13"),
)
NUMPY = ("im2col", "banded", "tap", "fft")
# NumPy algorithms that no longer exist. Stored searches and users' settings still name them.
REMOVED = ("gemm", "col2im", "depthwise")
NATIVE = (
    *("direct", "depthwise", "dot", "rows", "sliding", "matrix", "pointwise", "unfolded"),
    *(f"winograd{tile}" for tile in ("2", "4", "6", "1x2", "1x4", "4x6")),
)
# In a template, each of these symbols stands for one or more of its characters.
_SYMBOLS = {"#": digits, "@": ascii_letters + digits + "_:+", "~": digits + "_k=-"}
_PARAMETERS = re.compile(r",|:tile=|_k\d")
_GLOB_TOKEN = re.compile(r"\[!?.[^\]]*\]|.")


def method_of(name: str) -> str:
    """Return a candidate's name without its parameters, as the summary of ``warm`` prints it."""
    return _PARAMETERS.split(name, maxsplit=1)[0]


def is_removed(name: str) -> bool:
    """Tell whether a stored name is a removed NumPy algorithm's. A GPU's ``gemm`` has no tile."""
    return ":tile=" in name and method_of(name) in REMOVED


def covers(item: str, name: str) -> bool:
    """Tell whether an item is a glob of a candidate's name, with or without its parameters."""
    return any(fnmatchcase(spelling, item) for spelling in _spellings(name))


@lru_cache(256)
def is_known(name: str) -> bool:
    """Tell whether some back end of this version has the method of a stored name."""
    return not is_removed(name) and _can_match(method_of(name))


@lru_cache(256)
def items_of(word: str, setting: str) -> tuple[str, ...]:
    """Split a word at the commas that are not part of a name. Refuse an item that bans nothing."""
    pieces, items = [piece for piece in word.split(",") if piece], []
    while pieces:
        counts = range(len(pieces), 0, -1)
        count = next((n for n in counts if _can_match(",".join(pieces[:n]))), None)
        if count is None:
            hint = _hint(pieces[0])
            raise ArgumentError(f"{setting} has {pieces[0]!r}, which matches no candidate; {hint}")
        items.append(",".join(pieces[:count]))
        del pieces[:count]
    return tuple(items)


def _hint(item: str) -> str:
    for glob in (f"native:{item}", f"{item}:*"):
        if _can_match(glob):
            return f"did you mean {glob!r}?"
    known = dict.fromkeys([*NOTES[:3], *(f"native:{m}" for m in (*NATIVE, "fft")), *NUMPY])
    return f"{suggestion(item, known)}, or a glob such as 'onednn:*' or '*eng23'"


def _spellings(name: str) -> Iterator[str]:
    yield from (name, method_of(name))
    yield from (name[: comma.start()] for comma in re.finditer(",", name))


def _can_match(item: str) -> bool:
    tokens = _GLOB_TOKEN.findall(item)
    return item in NOTES or any(_overlap(tokens, template) for template in _templates())


@cache
def _templates() -> list[str]:
    """Return a template for each spelling of each name."""
    names = [f"{algorithm}:tile=#,threads=#x#" for algorithm in NUMPY + REMOVED]
    for method, held in product(NATIVE, ("whole", "panel")):
        names.append(f"native:{method},tile=#,threads=#x#,filter={held}")
    names += ["native:fft,lengths=#x#x#,threads=#x1", "cufft:whole", "gemm"]
    for order, batch in product(("NCHW", "NHWC", "any"), ("all", "#")):
        names.append(f"onednn:@,order={order},batch={batch},threads=#,dtype=bfloat16")
    fusions = ["", "fused:", "fused:runtime:", "fused:nhwc:", "fused:runtime:nhwc:"]
    forms = [("", form) for form in ("wlast:", "padded:", "s2d:", "channels#:", "split#:")]
    names += map("".join, product(fusions, *forms, ["eng#", "eng#_k~"]))
    return list(dict.fromkeys(spelling for name in names for spelling in _spellings(name)))


def _overlap(tokens: list[str], template: str) -> bool:
    """Tell whether some name fits both a glob's tokens and a template."""
    matched = {0}  # how much of the template the tokens so far may have covered
    for token in tokens:
        if token == "*":
            matched = set(range(min(matched), len(template) + 1))
            continue
        onward = {n + 1 for n in matched if n < len(template) and _fits(token, template[n])}
        repeated = {n for n in matched if n and template[n - 1] in _SYMBOLS}
        matched = onward | {n for n in repeated if _fits(token, template[n - 1])}
        if not matched:
            return False
    return len(template) in matched


@lru_cache(4096)
def _fits(token: str, symbol: str) -> bool:
    return any(fnmatchcase(character, token) for character in _SYMBOLS.get(symbol, symbol))
