"""ONNX's quantized convolutions: its own cases, and warming the files that its quantizer makes."""

import re
import warnings
from types import SimpleNamespace

import numpy as np
import pytest

import convtune as ct
from convtune import workloads
from tests.cli.support import counts
from tests.support import random

onnx = pytest.importorskip("onnx")
node = onnx.helper.make_node
pytestmark = pytest.mark.usefixtures("one_onnx_process")


def installed_cases():
    """Importing a module of ONNX's cases runs them, and each hands its data to ``expect``."""
    from onnx.backend.test.case.node import _NodeTestCases, convinteger, qlinearconv  # noqa: F401

    return [
        case for case in _NodeTestCases if re.match("test_(convinteger|qlinearconv)", case.name)
    ]


def sums(x, w, x_zero_point, w_zero_point, **options):
    """A filter's zero point is the caller's to remove. One that is 9 bits wide takes two halves."""
    w = w.astype(int) - np.reshape(w_zero_point, (-1, 1, 1, 1))
    halves = [half.astype("int8") for half in (w // 2, w - w // 2)]
    w = np.concatenate(halves, 1)
    return ct.conv_forward(np.tile(x, (1, 2, 1, 1)), w, x_zero_point=x_zero_point, **options)


def test_onnxs_own_cases(quick_searches):
    cases = installed_cases()
    assert {case.model.graph.node[0].op_type for case in cases} == {"ConvInteger", "QLinearConv"}
    for case in cases:
        ((given, (expected,)),), (conv,) = case.data_sets, case.model.graph.node
        pads = next((a.ints for a in conv.attribute if a.name == "pads"), [0] * 4)
        padding = list(zip(pads[:2], pads[2:], strict=True))
        if conv.op_type == "ConvInteger":
            found = sums(*[*given, 0][:4], padding=padding)
        else:
            x, x_scale, x_zero_point, w, w_scale, w_zero_point, y_scale, y_zero_point = given
            ending = {"alpha": x_scale * w_scale / y_scale, "y_zero_point": y_zero_point}
            found = sums(x, w, x_zero_point, w_zero_point, dtype=expected.dtype, **ending)
        np.testing.assert_array_equal(found, expected, case.name, strict=True)


@pytest.fixture(scope="module")
def float_model(tmp_path_factory):
    nodes = [
        node("Conv", ["x", "w1", "b1"], ["a"], pads=[1] * 4, name="first"),
        node("Relu", ["a"], ["r"]),
        node("Conv", ["r", "w2"], ["c"], name="second"),
        node("Add", ["c", "r"], ["s"]),
        node("Sigmoid", ["s"], ["g"]),
        node("Concat", ["g", "r"], ["j"], axis=1),
        node("AveragePool", ["j"], ["p"], kernel_shape=[2, 2], strides=[2, 2]),
        node("Conv", ["p", "w3"], ["y"], name="last"),
    ]
    shapes = {"w1": (8, 3, 3, 3), "b1": (8,), "w2": (8, 8, 1, 1), "w3": (4, 16, 1, 1)}
    weights = [onnx.numpy_helper.from_array(random(shape), name) for name, shape in shapes.items()]
    x, y = (
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
        for name, shape in (("x", ["n", 3, 8, 8]), ("y", ["n", 4, 4, 4]))
    )
    graph, opset = onnx.helper.make_graph(nodes, "g", [x], [y], weights), ("", 19)
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid(*opset)])
    model.ir_version, path = 9, tmp_path_factory.mktemp("onnx") / "float.onnx"
    onnx.save(model, path)
    return path


def quantized(source, target, kind, **options):
    with warnings.catch_warnings(action="ignore"):
        tools = pytest.importorskip("onnxruntime.quantization")
        if kind == "dynamic":
            tools.quantize_dynamic(source, target)
        else:
            samples = iter([{"x": random((2, 3, 8, 8))}, None])
            reader = SimpleNamespace(get_next=lambda: next(samples))
            options["activation_type"] = tools.QuantType[options["activation_type"]]
            tools.quantize_static(source, target, reader, tools.QuantFormat[kind], **options)
    return target


def summary(path):
    jobs = workloads.load(path, {"batch": 2, "passes": "forward"})
    assert not jobs.unresolved
    fullest = {job.problem.w: job.problem for job in reversed(list(jobs))}
    return [(p.x, p.dtype, p.result, p.epilogue.key) for p in reversed(fullest.values())]


@pytest.mark.parametrize("kind", ["QDQ", "QOperator"])
@pytest.mark.parametrize(
    ("activations", "dtype", "per_channel"), [("QInt8", "int8", True), ("QUInt8", "uint8", False)]
)
def test_static_quantization(float_model, tmp_path, kind, activations, dtype, per_channel):
    options = {"activation_type": activations, "per_channel": per_channel}
    path = quantized(float_model, tmp_path / "m.onnx", kind, **options)
    alpha = "scales" if per_channel else "alpha"
    assert summary(path) == [
        ((2, 3, 8, 8), dtype, dtype, f"{alpha}+bias"),
        ((2, 8, 8, 8), dtype, dtype, alpha),
        ((2, 16, 4, 4), dtype, dtype, alpha),
    ]


def test_a_warmed_file_serves_its_calls(float_model, tmp_path, quick_searches):
    path = quantized(float_model, tmp_path / "m.onnx", "dynamic")
    assert counts("warm", path, "--batch", 2, "--device", "cpu") == (3, 3, 0, 0, 0)
    x, w = np.ones((2, 16, 4, 4), "uint8"), np.ones((4, 16, 1, 1), "int8")
    with ct.settings(on_miss="error"):
        assert (ct.conv_forward(x, w, x_zero_point=200) == -199 * 16).all()


def test_where_quantization_begins_and_ends(tmp_path):
    def pair(name, result):
        return [
            node("QuantizeLinear", [name, "scale", "zero"], [f"{name} in 8 bits"]),
            node("DequantizeLinear", [f"{name} in 8 bits", "scale", "zero"], [result]),
        ]

    nodes = [*pair("w", "v"), node("Conv", ["x", "v"], ["a"]), *pair("a", "b")]
    nodes += [node("Conv", ["b", "v"], ["c"]), node("Relu", ["c"], ["d"]), *pair("d", "e")]
    nodes += [node("Conv", ["e", "v"], ["y"])]
    values = {"w": random((2, 2, 2)), "scale": np.float32(1), "zero": np.int8(0)}
    weights = [onnx.numpy_helper.from_array(np.array(v), name) for name, v in values.items()]
    x = onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [1, 2, 9])
    graph = onnx.helper.make_graph(nodes, "g", [x], [onnx.ValueInfoProto(name="y")], weights)
    onnx.save(onnx.helper.make_model(graph), tmp_path / "m.onnx")
    problems = [job.problem for job in workloads.load(tmp_path / "m.onnx", {"passes": "forward"})]
    assert [
        (p.dtype, p.result, p.epilogue.key, p.x_zero_point) for p in problems[:2] + problems[3:4]
    ] == [
        ("float32", None, "none", 0),
        ("int8", "int8", "alpha+relu", 0),
        ("int8", "float32", "alpha", 0),
    ]
