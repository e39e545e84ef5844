"""Which packages are installed, and which of them cannot live together."""

from contextlib import suppress
from importlib import metadata

_CORE = ("numpy", "scipy", "ml_dtypes", "threadpoolctl")
_RIVALS = (("cupy", "cupy-cuda12x", "cupy-cuda13x"), ("nvidia-cudnn-cu12", "nvidia-cudnn-cu13"))
_OTHERS = ("cuda-bindings", "cuda-pathfinder", "torch")


def _versions(*names: str) -> dict[str, str]:
    found = {}
    for name in names:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def cuda_packages() -> dict[str, str]:
    return _versions(*(name for rivals in _RIVALS for name in rivals))


def packages() -> dict[str, str]:
    return _versions(*_CORE) | cuda_packages() | _versions(*_OTHERS)


def conflicts() -> list[str]:
    installed = cuda_packages()
    together = ([name for name in rivals if name in installed] for rivals in _RIVALS)
    return [
        f"{' and '.join(names)} install into one folder and overwrite each other; "
        "uninstall them all, then install one"
        for names in together
        if len(names) > 1
    ]
