"""Results that are put together from pieces, each of which is written into its own channels.

A concatenation has several pieces. A batch norm or an activation after it is applied on the way, so
the concatenation itself is never stored. Pooling and the like write straight into their slice.
"""

from typing import Any

from torch import Tensor
from torch.fx import Node

from convtune.backends.cpu.compiled.launches import MOST_PIECES, Kernel, Operand, Piece, Sampling
from convtune.core.problem import NCHW, NHWC, dense_strides
from convtune.torch.graph.between import sampling
from convtune.torch.graph.between.step import KernelStep, Values, Work, are_float32
from convtune.torch.graph.chain import Chain
from convtune.torch.graph.constants import Constants
from convtune.torch.graph.folding import are_finite, batch_norm_of, scale_and_bias
from convtune.torch.graph.linear import LAYER
from convtune.torch.graph.nodes import arguments, example, operator_name
from convtune.torch.graph.run import Run, has_strides, rows_of

_LONGEST_ROW = 2**18  # one thread copies a row, so PyTorch is quicker with longer ones


def read(chain: Chain, weights: Constants) -> KernelStep | None:
    node = chain[0]
    if not are_float32(chain[-1]):
        return None
    if (scaling := batch_norm_of(node)) and weights.is_constant(scaling):
        x, values = arguments(node)["input"], weights.value(scaling)
        terms = scale_and_bias(LAYER, values[3].float(), None, [values])
        return _Pieces(x, terms) if are_finite(*terms) else None
    if example(chain[-1]).dim() > 2 and (_is_concatenation(node) or sampling.read(node)):
        return _Pieces(node)
    return None


def _is_concatenation(node: Node) -> bool:
    if operator_name(node) not in ("cat", "concat", "concatenate"):
        return False
    (parts, axis), rank = arguments(node).values(), example(node).dim()
    is_alike = are_float32(*parts) and all(example(part).dim() == rank for part in parts)
    return is_alike and axis in (1, 1 - rank)


class _Pieces(KernelStep):
    def __init__(self, whole: Node, terms: tuple[Tensor, Tensor] | None = None) -> None:
        """``terms`` are the gain and the shift of each channel."""
        super().__init__()
        self._terms, self._parts = terms, list[tuple[Node, sampling.Resampling | None]]()
        self._add(whole, is_own=terms is None)
        resampled = [how for _, how in self._parts if how]
        self.absorbs_activation = self.reads_slices = not resampled
        self.label = "batch_norm" if terms else resampled[0].routine if resampled else "cat"
        self.overwrites = whole if terms else None

    def _add(self, node: Node, is_own: bool) -> None:
        """``is_own`` says that nothing else needs the node, and that its values go unchanged."""
        how = sampling.read(node) if is_own else None
        if how or _is_concatenation(node):
            self._earlier.append(node)
        if _is_concatenation(node):
            parts = arguments(node)["tensors"]
            for part in parts:
                if any(map(sampling.read, part.users)):  # that piece needs this one's whole value
                    self._parts.append((part, None))
                else:
                    self._add(part, is_own and len(part.users) == 1 == parts.count(part))
        else:
            self._parts.append((how.x if how else node, how))

    def _work(self, run: Run, values: Values) -> Work | None:
        given = [values(node) for node, _ in self._parts]
        if not all(map(Tensor.numel, given)):
            return None
        largest = max(given, key=Tensor.numel)
        is_short = sum(x.numel() // len(x) for x in given) <= _LONGEST_ROW
        if self.label == "cat" and is_short and largest.is_contiguous() and not _pitch(largest):
            return self._channels_first(run, given)
        if not any(map(_pitch, given)):
            return None
        samplings: list[Any] = [
            how.axes(x.shape[2:], values(how.given)) if how else ()
            for x, (_, how) in zip(given, self._parts, strict=True)
        ]
        if None in samplings:
            return None
        cells = [axis.output for axis in samplings[0]] or given[0].shape[2:]
        y = self._result(run, given[0], (len(given[0]), sum(x.shape[1] for x in given), *cells))
        parts = [
            x if _pitch(x) and not axes else run.dense(x, dense_strides(x.shape, NHWC), at)
            for at, (x, axes) in enumerate(zip(given, samplings, strict=True))
        ]
        return Work(y, self._kernels(y, parts, samplings))

    def _channels_first(self, run: Run, given: list[Tensor]) -> Work:
        """Such as tokens, one behind the other. Each sample is one long row of the kernel."""
        shape = len(given[0]), sum(x.shape[1] for x in given), *given[0].shape[2:]
        y = self._result(run, given[0], shape, dense_strides(shape, NCHW))
        parts = (run.dense(x, dense_strides(x.shape, NCHW), at) for at, x in enumerate(given))
        rows = [x.flatten(1) for x in parts]
        return Work(y, self._kernels(y.flatten(1), rows, [()] * len(rows)))

    def _kernels(self, y: Tensor, parts: list[Tensor], samplings: list[Any]) -> list[Kernel]:
        kernels, pieces, first, pitch = [], [], 0, y.shape[1]
        for x, axes, (_, how) in zip(parts, samplings, self._parts, strict=True):
            if how:
                axes = (*[Sampling()] * (3 - len(axes)), *axes)
                place = y.data_ptr() + first * y.itemsize, pitch, x.data_ptr()
                kernels.append(Kernel(how.routine, *rows_of(x), *place, axes=axes))
            else:
                source = Operand(x.data_ptr(), x.stride(0), _pitch(x), 1)
                pieces.append(Piece(source, first, x.shape[1]))
            first += x.shape[1]
        terms = tuple(Operand(term.data_ptr(), 0, 0, 1) for term in self._terms or ())
        whole = Kernel("map", *rows_of(y), y.data_ptr(), pitch, terms=terms, **self._activation)
        runs = (pieces[at : at + MOST_PIECES] for at in range(0, len(pieces), MOST_PIECES))
        return kernels + [whole._replace(pieces=tuple(some)) for some in runs]


def _pitch(x: Tensor) -> int:
    """Return the step between rows, if x is some channels of a channels-last tensor. Else 0."""
    samples, channels, *cells = x.shape
    innermost = [axis for axis in (0, *range(2, x.dim())) if x.shape[axis] > 1][-1:]
    pitch = max([channels, *map(x.stride, innermost)])
    return pitch * has_strides(x, dense_strides((samples, pitch, *cells), NHWC))
