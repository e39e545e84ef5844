"""convtune in PyTorch: functions with autograd, ``convert`` for models, and their ``workload``."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ImportError("convtune.torch needs PyTorch 2.11 or later: pip install torch")

from convtune.torch.conversion import ConversionWarning, convert
from convtune.torch.functional import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from convtune.torch.linalg import inv, matmul, qr, solve
from convtune.torch.tracing import workload

__all__ = [
    "ConversionWarning",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "convert",
    "inv",
    "matmul",
    "qr",
    "solve",
    "workload",
]
