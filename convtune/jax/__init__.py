"""convtune in JAX: a replacement for ``jax.lax.conv_general_dilated``."""

from convtune.core import installation as _installation

try:
    import jax as _jax
except ImportError as _error:
    raise ImportError(
        f"convtune.jax needs JAX ({_installation.first_line(_error)}); "
        f"{_installation.remedy('jax')}"
    ) from _error
if _jax.__version_info__ < (0, 10):
    raise ImportError(
        f"convtune.jax needs JAX 0.10 or later, not {_jax.__version__}; "
        f"{_installation.remedy('jax')}"
    )

from convtune.jax.convolution import conv_general_dilated

__all__ = ["conv_general_dilated"]
