"""Settings: the defaults, then the environment, then ``configure``, then ``settings`` blocks."""

import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from functools import cache, lru_cache
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from convtune.core import exclusion
from convtune.core.source_list import Concealed, absolute, split_sources
from convtune.core.units import parse_size
from convtune.errors import ArgumentError, suggestion

EFFORTS = ("quick", "normal", "exhaustive")
ON_MISS = ("tune", "heuristic", "nearest", "gradual", "error")
OFF = "off"
Location = str | os.PathLike[str]  # a path or a URL
MOST_THREADS = 4096
_PREFIX = "CONVTUNE_"
# What Kubernetes sets in every pod for a service that is named convtune or convtune-anything.
_OF_A_SERVICE = re.compile(
    r".*_(SERVICE_HOST|SERVICE_PORT(_.+)?|PORT(_\d+_(TCP|UDP|SCTP)(_PROTO|_PORT|_ADDR)?)?)"
)
_LIKENESS = 0.7  # by difflib: CACHE is a mistake for CACHE_DIR, but SHA is none for SHARED
_WORDS = dict.fromkeys(("1", "true", "yes", "on"), True)
_WORDS |= dict.fromkeys(("0", "false", "no", "off"), False)


class _Default(str):
    """A setting's default, whose type shows that nobody gave it."""


class Settings(NamedTuple):
    """The settings of one call. None means "not given", which can differ from the default."""

    tolerance: float = 0.10
    workspace_limit: int | None = None
    deterministic: bool = False
    allow_tf32: bool | None = None
    on_miss: str = _Default("tune")
    effort: str | None = None
    cache_dir: str | None = None
    record: str | None = None
    shared: tuple[str, ...] = ()
    exclude: tuple[str, ...] | None = None
    threads: int | None = None
    plan_dir: str | None = None  # not a user's setting: where a worker keeps compiled plans

    @property
    def gives_on_miss(self) -> bool:
        return not isinstance(self.on_miss, _Default)

    @property
    def tunes_on_miss(self) -> bool:
        return self.on_miss == "tune" and not self.deterministic

    @property
    def borrows(self) -> bool:
        return self.on_miss in ("nearest", "gradual")

    @property
    def tunes_gradually(self) -> bool:
        """If so, no call may wait for a search or a compiler."""
        return self.on_miss == "gradual" and not self.deterministic


def _refuse(name: str, value: object, expected: str) -> ArgumentError:
    shown = f"a URL, as {type(value).__name__}" if "://" in repr(value) else repr(value)
    return ArgumentError(f"{name} is {shown}; expected {expected}")  # a URL may hold a password


def parse_tolerance(name: str, value: Any) -> float:
    percent = isinstance(value, str) and value.rstrip().endswith("%")
    number = math.nan
    if isinstance(value, str | Real) and not isinstance(value, bool):
        with suppress(ValueError, OverflowError):
            number = float(str(value).rstrip().removesuffix("%") if percent else value)
    if not 0 <= number < math.inf:
        raise _refuse(name, value, "a fraction of 0 or more, such as 0.1, or '10%'")
    return number / 100 if percent else number


def _parse_plausible_tolerance(name: str, value: Any) -> float:
    """Refuse a setting such as 10, which nearly always means 10%."""
    fraction = parse_tolerance(name, value)
    if fraction > 1 and "%" not in str(value):
        raise ArgumentError(
            f"{name} is {value!r}, which would allow {fraction:.0%} more time; for {fraction:g}%, "
            f"give {fraction / 100:g}. If you mean it, give '{fraction:.0%}'"
        )
    return fraction


def parse_limit(name: str, value: Any) -> int | None:
    if isinstance(value, str):
        if value.strip().lower() in ("auto", "automatic"):
            return None
        if (size := parse_size(value)) is not None:
            return size
    whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if whole and not isinstance(value, bool) and value >= 0:
        return int(value)
    raise _refuse(name, value, "bytes, a size such as '256MiB', or 'auto'")


def _parse_threads(name: str, value: Any) -> int | None:
    text = str(value).strip().lower() if isinstance(value, str | Integral) else ""
    if text in ("auto", "automatic"):
        return None
    if re.fullmatch("[0-9]{1,9}", text) and 1 <= int(text) <= MOST_THREADS:
        return int(text)
    lists = "; only warm, check and verify take several" if "," in text else ""
    raise _refuse(name, value, f"a number from 1 to {MOST_THREADS}, or 'auto'{lists}")


def parse_thread_counts(value: Any) -> tuple[int | None, ...]:
    """Parse one value of ``threads``, a list of them, or text such as ``"1,2,4"``."""
    listed = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
    items = value.split(",") if isinstance(value, str) else list(value) if listed else [value]
    return tuple(_parse_threads("threads", item) for item in items or [value])


def _parse_flag(name: str, value: Any) -> bool:
    if isinstance(value, Integral | np.bool_ | str) and str(value).strip().lower() in _WORDS:
        return _WORDS[str(value).strip().lower()]
    raise _refuse(name, value, "true or false")


def _one_of(*words: str) -> Callable[[str, Any], str]:
    def parse(name: str, value: Any) -> str:
        if isinstance(value, str) and value.strip().lower() in words:
            return value.strip().lower()
        raise ArgumentError(f"{name} is {value!r}; {suggestion(value, words)}")

    return parse


def parse_path(name: str, value: Any, expected: str) -> str:
    """Return a local path. A URL is refused without being quoted, since it may hold a password."""
    path = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if isinstance(path, str) and (url := re.match(r"\s*([a-zA-Z][\w+:]+):[/\\]", path)):
        raise ArgumentError(f"{name} is a URL ({url[1]}://...); expected {expected}")
    if not isinstance(path, str) or not path.strip() or "\0" in path:
        raise _refuse(name, value, expected)
    return path


def _path_or_off(expected: str) -> Callable[[str, Any], str]:
    def parse(name: str, value: Any) -> str:
        path = parse_path(name, value, expected)
        # Absolute, so that it stays where it is when the program changes folder.
        return OFF if path.lower() == OFF else os.path.abspath(os.path.expanduser(path))

    return parse


def parse_location(name: str, value: Any) -> str:
    if isinstance(value, str) and "://" in value and "\0" not in value:
        return value
    # pathlib turns "s3://team" into "s3:/team", which would name a local folder.
    return parse_path(name, value, "a path, or a URL as a string and with both its slashes")


def _parse_sources(name: str, value: Any) -> tuple[str, ...]:
    if isinstance(value, str):
        value = [] if value.strip().lower() == OFF else split_sources(name, value)
    listed = value if isinstance(value, Iterable) and not isinstance(value, bytes) else [value]
    sources = (s if isinstance(s, Concealed) else absolute(parse_location(name, s)) for s in listed)
    return tuple(dict.fromkeys(sources))


def _parse_patterns(name: str, value: Any) -> tuple[str, ...]:
    listed = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
    items = list(value) if listed else [value]
    if not all(isinstance(item, str) for item in items):
        raise _refuse(name, value, "notes or globs over names, such as 'fft winograd onednn:*'")
    words = (word for item in items for word in item.split())
    return tuple(sorted({item for word in words for item in exclusion.items_of(word, name)}))


_PARSERS: dict[str, Callable[[str, Any], Any]] = {
    "tolerance": _parse_plausible_tolerance,
    "workspace_limit": parse_limit,
    "deterministic": _parse_flag,
    "allow_tf32": _parse_flag,
    "on_miss": _one_of(*ON_MISS),
    "effort": _one_of(*EFFORTS),
    "cache_dir": _path_or_off(
        "a folder, or 'off'. For a remote folder, use the setting shared (CONVTUNE_SHARED)"
    ),
    "record": _path_or_off("a file, or 'off'"),
    "shared": _parse_sources,
    "exclude": _parse_patterns,
    "threads": _parse_threads,
}


def _parse(given: Mapping[str, Any]) -> dict[str, Any]:
    parsed = {}
    for name, value in given.items():
        if name not in _PARSERS:
            raise ArgumentError(f"{name!r} is not a setting; {suggestion(name, _PARSERS)}")
        default = Settings._field_defaults[name]
        parsed[name] = default if value is None else _PARSERS[name](name, value)
    return parsed


def _from_environment() -> dict[str, Any]:
    variables = {_PREFIX + name.upper(): name for name in _PARSERS}
    parsed = {}
    for variable in [variable for variable in os.environ if variable.startswith(_PREFIX)]:
        if variable not in variables:
            _refuse_if_misspelt(variable)
        elif value := os.environ[variable]:
            parsed[variables[variable]] = _PARSERS[variables[variable]](variable, value)
    return parsed


@cache
def _refuse_if_misspelt(variable: str) -> None:
    """Refuse a near miss of a setting's name. Any other, such as CONVTUNE_VERSION, is not ours."""
    from difflib import get_close_matches  # slow to import

    close = get_close_matches(variable.removeprefix(_PREFIX).lower(), _PARSERS, 1, _LIKENESS)
    if close and not _OF_A_SERVICE.fullmatch(variable):
        meant = _PREFIX + close[0].upper()
        raise ArgumentError(f"{variable} is not a setting; did you mean {meant!r}?")


class _Block:
    """The settings given to a ``with`` block, and a cached merge of them with the process's."""

    def __init__(self, given: dict[str, Any]) -> None:
        self.given = given
        self.resolved: tuple[Settings | None, Settings] = (None, Settings())


_configured: dict[str, Any] = {}
_process: Settings | None = None
_block: ContextVar[_Block | None] = ContextVar("convtune.settings", default=None)
_followed: ContextVar[int | None] = ContextVar("convtune.threads", default=None)


def _refresh() -> Settings:
    global _process
    _process = Settings(**(_from_environment() | _configured))
    return _process


def current() -> Settings:
    process, block = _process or _refresh(), _block.get()
    if block is None:
        return process
    base, resolved = block.resolved
    if base is not process:
        resolved = process._replace(**block.given)
        block.resolved = (process, resolved)
    return resolved


def with_on_miss(on_miss: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function as within ``settings(on_miss=...)``, which takes far longer to enter."""
    context = copy_context()
    context.run(_block.set, _inner_block(_block.get(), on_miss))
    return context.run(function, *arguments)


@lru_cache(16)
def _inner_block(outer: _Block | None, on_miss: str) -> _Block:
    return _Block((outer.given if outer else {}) | {"on_miss": on_miss})


def origins(block: str) -> dict[str, str]:
    """Say where each setting's value comes from. ``block`` is the word for a ``with`` block."""
    inner = _block.get()
    return (
        dict.fromkeys(_PARSERS, "default")
        | {name: _PREFIX + name.upper() for name in _from_environment()}
        | dict.fromkeys(_configured, "configure")
        | dict.fromkeys(inner.given if inner else (), block)
    )


# Returns the count of threads of the library whose arrays a call has, if any.
followed_threads = _followed.get


class following:
    """Within a ``with`` block, makes another library's count of threads the automatic one."""

    def __init__(self, threads: int) -> None:
        self._threads = threads

    def __enter__(self) -> None:
        self._token = _followed.set(self._threads)

    def __exit__(self, *error: object) -> None:
        _followed.reset(self._token)


def configure(**given: Any) -> None:
    """Change settings for the whole process.

    A variable such as ``CONVTUNE_TOLERANCE`` gives a setting its first value, and a ``settings``
    block overrides this function. None restores a setting's default.

    Parameters
    ----------
    tolerance : float or str, default 0.1
        How much slower than the fastest an algorithm may be, to be chosen for using less memory:
        a fraction up to 1, or a percentage such as "10%".
    workspace_limit : int or str, default automatic
        The most scratch memory that a call may use: bytes, or a size such as "256MiB".
    on_miss : str, default "tune"
        What a call does if its problem is not in the cache: "tune" now; use the "heuristic" or
        the "nearest" entry; answer likewise and tune in "gradual" steps; or raise an "error".
        For ``signal`` and ``ndimage``, the default is "gradual".
    effort : str
        How widely to search: "quick", "normal" or "exhaustive".
    deterministic : bool, default False
        Use only repeatable algorithms, and never choose by timing anew.
    allow_tf32 : bool
        Let float32 work on a GPU round its inputs to TF32.
    exclude : str or list of str
        Candidates that never run: "fft", "winograd", names, or globs such as "onednn:*".
    threads : int, default automatic
        The CPU threads of a call.
    cache_dir : path or "off"
        The folder of the persistent cache.
    shared : list of paths or URLs
        Bundles, or folders of bundles, that are read behind the local cache.
    record : path
        A file to which each new problem is added, for ``warm`` to read later.

    Examples
    --------
    >>> import convtune as ct
    >>> ct.configure(workspace_limit="256MiB", exclude="fft")
    """
    _configured.update(_parse(given))
    _refresh()


@contextmanager
def settings(**given: Any) -> Iterator[None]:
    """Change settings within a ``with`` block, for this thread or task alone.

    Parameters
    ----------
    **given
        The settings that ``configure`` describes.

    Examples
    --------
    >>> import numpy as np, convtune as ct
    >>> x, w = np.ones((2, 3, 8, 8), "float32"), np.ones((4, 3, 3, 3), "float32")
    >>> with ct.settings(on_miss="heuristic"):
    ...     ct.plan_forward(x, w, stride=3).source
    'heuristic'
    """
    outer = _block.get()
    block = _Block((outer.given if outer else {}) | _parse(given))
    _refresh()
    token = _block.set(block)
    try:
        yield
    finally:
        _block.reset(token)
