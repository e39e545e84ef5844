"""What a finalized plan computes, read from its own JSON."""

import ctypes

import numpy as np

from convtune.core.dtypes import FP8, numpy_dtype
from tests import reference
from tests.emulation.memory import Region

_DTYPES = {"HALF": "float16", "BFLOAT16": "bfloat16", "FLOAT": "float32", "DOUBLE": "float64"}
_DTYPES |= {"INT8": "int8", "UINT8": "uint8", "INT32": "int32", "FP8_E4M3": FP8}
_ACTIVATIONS = {
    "SIGMOID": "sigmoid",
    "TANH": "tanh",
    "ELU": "elu",
    "GELU": "gelu",
    "SWISH": "silu",
}


def stored_tensors(graph):
    return {t["name"]: t for t in graph["tensors"] if not (t["isVirtual"] or t["isByValue"])}


def by_value(graph, pointers):
    """Return the scalars that cuDNN reads from the host's memory, as the launch is made."""
    regions = {
        t["name"]: region(t, pointers[t["name"]]) for t in graph["tensors"] if t["isByValue"]
    }
    return {
        name: np.frombuffer(ctypes.string_at(r.pointer, r.dtype.itemsize), r.dtype).reshape(r.shape)
        for name, r in regions.items()
    }


def _dtype(name):
    return numpy_dtype(_DTYPES[name.removeprefix("CUDNN_DATA_")])


def stored(values, dtype):
    """Convert as a GPU's instructions do: to the nearest even, and in 8 bits with saturation."""
    if dtype.kind in "iu":
        values = np.rint(values).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return (values.clip(-448, 448) if dtype.name == FP8 else values).astype(dtype)


def region(tensor, pointer):
    assert pointer % tensor["ptrAlignment"] == 0, "the plan was promised a better alignment"
    dtype = _dtype(tensor["dataType"])
    strides = tuple(stride * dtype.itemsize for stride in tensor["stride"])
    return Region(pointer, tuple(tensor["dim"]), strides, dtype)


def result_name(graph):
    last = graph["nodes"][-1]
    return last.get("dX") or last.get("dW") or last["Y"]


def evaluate(graph, arrays, tf32):
    """Return the graph's result in float64."""
    values = {name: array.astype(np.float64) for name, array in arrays.items()}
    shapes = {tensor["name"]: tuple(tensor["dim"]) for tensor in graph["tensors"]}
    double = any(array.dtype == np.float64 for array in arrays.values())
    integers = arrays["1"].dtype.kind == "i"
    for node in graph["nodes"]:
        is_exact = integers and node["mathPrec"] == "CUDNN_DATA_INT32"
        assert is_exact or node["mathPrec"] == (
            "CUDNN_DATA_DOUBLE" if double else "CUDNN_DATA_FLOAT"
        )
        if "pointwiseMode" not in node:
            assert is_exact == integers
            _convolution(node, values, shapes, _to_tf32 if tf32 else lambda a: a)
        elif integers and not is_exact:  # how an integer is rounded depends on each step's type
            values[node["Y"]] = _pointwise(node, values).astype(np.float32).astype(np.float64)
        else:
            values[node["Y"]] = _pointwise(node, values)
    return values[result_name(graph)]


def _to_tf32(values):
    bits = values.astype(np.float32).view(np.uint32)
    return np.where(np.isnan(values), np.nan, ((bits + 0x1000) & 0xFFFFE000).view(np.float32))


def _pointwise(node, values):
    mode = node["pointwiseMode"].removeprefix("CUDNN_POINTWISE_")
    if mode == "ADD":
        return node["alpha1"] * values[node["X"]] + node["alpha2"] * values[node["B"]]
    if mode == "MUL":
        return node["alpha1"] * values[node["X"]] * node["alpha2"] * values[node["B"]]
    if mode == "IDENTITY":
        return node["alpha1"] * values[node["X"]]
    if mode == "RELU_FWD":
        x, lower = node["alpha1"] * values[node["X"]], node["lowerClip"]
        below = lower + node["lowerClipSlope"] * (x - lower) if node["lowerClipSlope"] else lower
        return np.where(x < lower, below, np.minimum(x, node["upperClip"]))
    return reference.ACTIVATIONS[_ACTIVATIONS[mode.removesuffix("_FWD")]](
        node["alpha1"] * values[node["X"]]
    )


def _convolution(node, values, shapes, rounded):
    x, w = node.get("X") or node["dX"], node.get("W") or node["dW"]
    before, after = (node.get(side) or node["pad"] for side in ("pad_lower", "pad_upper"))
    geometry = reference.Geometry(
        tuple(zip(before, after, strict=True)),
        node["stride"],
        node["dilation"],
        shapes[x][1] // shapes[w][1],
        node["mode"].removeprefix("CUDNN_").lower(),
    )
    assert geometry.output_shape(shapes[x], shapes[w]) == shapes[node.get("Y") or node["dY"]]
    if "dX" in node:
        name, sums = (
            x,
            reference.backward_data(
                rounded(values[node["dY"]]), rounded(values[w]), shapes[x], geometry
            ),
        )
    elif "dW" in node:
        name, sums = (
            w,
            reference.backward_filter(
                rounded(values[x]), rounded(values[node["dY"]]), shapes[w], geometry
            ),
        )
    else:
        name, sums = node["Y"], reference.forward(rounded(values[x]), rounded(values[w]), geometry)
    values[name] = node["alpha"] * sums + (node["beta"] * values[name] if node["beta"] else 0)
