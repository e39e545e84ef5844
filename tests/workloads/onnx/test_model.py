import warnings

import numpy as np
import pytest

import convtune as ct
from convtune import workloads
from tests.cli.support import counts, run
from tests.support import assert_close, python, random

onnx = pytest.importorskip("onnx")
node = onnx.helper.make_node
pytestmark = pytest.mark.usefixtures("one_onnx_process")


def value(name, shape=None, element=onnx.TensorProto.FLOAT):
    return onnx.helper.make_tensor_value_info(name, element, shape)


def model_of(nodes, x_shape, functions=(), notes=(), inputs=(), **weights):
    tensors = [
        onnx.numpy_helper.from_array(random(w) if isinstance(w, tuple) else w, name)
        for name, w in weights.items()
    ]
    graph = onnx.helper.make_graph(
        nodes, "g", [value("x", x_shape), *inputs], [value("y")], tensors, value_info=notes
    )
    opsets = [onnx.helper.make_opsetid("", 18), onnx.helper.make_opsetid("own", 1)]
    return onnx.helper.make_model(graph, opset_imports=opsets, functions=functions)


@pytest.fixture
def save(tmp_path):
    def save_model(model, **options):
        onnx.save(model, tmp_path / "m.onnx", **options)
        return tmp_path / "m.onnx"

    return save_model


def inputs_of(path, dims=None, **overrides):
    return [job.problem.x for job in workloads.load(path, {"passes": "forward"} | overrides, dims)]


@pytest.mark.parametrize(
    ("kind", "attributes"),
    [
        ("Conv", {"pads": [0, 1, 2, 0], "strides": [2, 1], "dilations": [1, 2], "group": 2}),
        ("Conv", {"auto_pad": "SAME_UPPER", "strides": [2, 2]}),
        ("Conv", {"auto_pad": "SAME_LOWER", "strides": [2, 1]}),
        ("Conv", {"auto_pad": "VALID"}),
        ("ConvTranspose", {"pads": [1, 0, 0, 1], "strides": [2, 3], "output_padding": [1, 2]}),
        ("ConvTranspose", {"auto_pad": "SAME_UPPER", "strides": [2, 1]}),
        ("ConvTranspose", {"auto_pad": "SAME_LOWER", "strides": [2, 1]}),
        ("ConvTranspose", {"output_shape": [18, 15], "strides": [2, 2]}),
    ],
)
def test_the_geometry_computes_what_onnx_does(save, kind, attributes):
    from onnx.reference import ReferenceEvaluator

    x, w = random((2, 4, 8, 7)), random((4, 4 // attributes.get("group", 1), 3, 2))
    model = model_of([node(kind, ["x", "w"], ["y"], **attributes)], x.shape, w=w)
    (found,) = (job.problem for job in workloads.load(save(model), {"passes": "forward"}))
    conv = ct.ConvolutionDescriptor(found.padding, found.stride, found.dilation, found.groups)
    y = (
        ct.conv_forward(x, w, conv)
        if kind == "Conv"
        else ct.conv_backward_data(x, w, found.x, conv)
    )
    assert_close(y, ReferenceEvaluator(model).run(None, {"x": x})[0])


def test_what_was_warmed_hits_without_the_external_weights(save, tmp_path):
    nodes = [
        node("Conv", ["x", "w", "b"], ["h"], pads=[1, 1]),
        node("ConvTranspose", ["h", "u"], ["y"], strides=[2]),
    ]
    model = model_of(nodes, ["batch", 16, "length"], w=(32, 16, 3), b=(32,), u=(32, 4, 2))
    path = save(model, save_as_external_data=True, location="weights", size_threshold=0)
    (tmp_path / "weights").unlink()
    assert counts("warm", path, "--device", "cpu", "--batch", "2", "--dim", "length=10") == (
        7,
        7,
        0,
        0,
        0,
    )
    code = """
        ones = lambda *shape: np.ones(shape, "float32")
        x, w = ones(2, 16, 10), ones(32, 16, 3)
        h, first = ct.vjp(ct.conv_forward, x, w, bias=ones(32), padding=1)
        y, second = ct.vjp(ct.conv_transpose, h, ones(32, 4, 2), stride=2)
        first(second(y)["x"])
        print(ct.stats().hits, ct.stats().misses)
    """
    assert python(code).split() == ["6", "0"]


def test_symbolic_sizes(save):
    path = save(
        model_of(
            [node("Conv", ["x", "w"], ["y"], name="stem")], ["N", 2, "H", None], w=(2, 2, 1, 1)
        )
    )
    assert inputs_of(path, {"H": "4,5", "x.3": 6}) == [(1, 2, 4, 6), (1, 2, 5, 6)]
    assert inputs_of(path, {"H": 4, "x.3": 6}, batch="2-3") == [(2, 2, 4, 6), (3, 2, 4, 6)]
    assert inputs_of(path, {"N": 7, "H": 4, "x.3": 6}) == [(7, 2, 4, 6)]
    assert "'stem' cannot be resolved" in (
        message := run("warm", path, "--dim", "H=4", code=2).stderr
    )
    assert "--dim x.3=SIZE" in message
    assert (
        "did you mean 'H'"
        in run("check", path, "--dim", "H=4", "--dim", "x.3=4", "--dim", "h=1", code=2).stderr
    )
    assert "NAME=VALUES" in run("check", path, "--dim", "4", code=2).stderr


def test_batch_scales_a_fixed_model_and_stale_shapes_are_not_believed(save):
    nodes = [node("Reshape", ["x", "shape"], ["frames"]), node("Conv", ["frames", "w"], ["y"])]
    stale = [value("frames", [99, 2, 5])]
    path = save(model_of(nodes, [2, 3, 2, 5], notes=stale, shape=np.array([6, 2, 5]), w=(2, 2, 1)))
    assert inputs_of(path) == [(6, 2, 5)]
    assert inputs_of(path, batch="1,4") == [(3, 2, 5), (12, 2, 5)]


def test_subgraphs_and_functions(save):
    def branch(name, stride):
        return onnx.helper.make_graph(
            [node("Conv", ["h", "w"], [name], strides=[stride])], name, [], [value(name)]
        )

    body = [node("Conv", ["a", "k"], ["b"])]
    block = onnx.helper.make_function(
        "own", "Block", ["a", "k"], ["b"], body, [onnx.helper.make_opsetid("", 18)]
    )
    nodes = [
        node("Block", ["x", "w"], ["g"], domain="own"),
        node("Block", ["g", "w"], ["h"], domain="own"),
        node("If", ["flag"], ["y"], then_branch=branch("one", 1), else_branch=branch("two", 2)),
    ]
    flag = value("flag", [], onnx.TensorProto.BOOL)
    path = save(model_of(nodes, ["N", 2, 12], [block], inputs=[flag], w=(2, 2, 3)))
    found = {(job.problem.x[2], job.problem.stride[0]) for job in workloads.load(path)}
    assert found == {(12, 1), (10, 1), (8, 1), (8, 2)}


def test_a_layer_that_cannot_be_resolved_is_named_and_the_rest_go_on(save):
    nodes = [
        node("Conv", ["x", "w"], ["a"]),
        node("Mystery", ["a"], ["b"], domain="own"),
        node("Conv", ["b", "w"], ["c"], name="after mystery"),
        node("DeformConv", ["x", "w", "x"], ["y"], name="deformable"),
    ]
    path = save(model_of(nodes, [1, 2, 12], w=(2, 2, 3)))
    assert counts("warm", path, "--device", "cpu", code=1) == (5, 3, 0, 0, 2)
    errors = run("check", path, "--device", "cpu", code=1).stderr
    assert "after mystery: the shape of 'b' cannot be inferred" in errors
    assert "deformable: DeformConv is not supported" in errors
    path = save(model_of(nodes[:3], [1, 2, 12], notes=[value("b", [1, 2, 7])], w=(2, 2, 3)))
    assert inputs_of(path) == [(1, 2, 12), (1, 2, 7)]


def test_files_that_are_no_model_with_convolutions(save):
    path = save(model_of([node("Relu", ["x"], ["y"])], [1, 2]))
    assert "has no Conv" in run("warm", path, code=2).stderr
    endless = onnx.helper.make_function(
        "own", "F", ["a"], ["b"], [node("F", ["a"], ["b"], domain="own")], []
    )
    assert (
        "nodes"
        in run(
            "warm", save(model_of([node("F", ["x"], ["y"], domain="own")], [1], [endless])), code=2
        ).stderr
    )
    for content in (b"", b"not a model", path.read_bytes()[:-9]):
        path.write_bytes(content)
        assert "m.onnx" in run("warm", path, code=2).stderr


def test_a_resnet50_exported_from_pytorch_has_the_shipped_geometry(tmp_path):
    torch = pytest.importorskip("torch")
    nn = torch.nn

    def unit(channels, filters, kernel, stride=1):
        return nn.Sequential(
            nn.Conv2d(channels, filters, kernel, stride, kernel // 2, bias=False),
            nn.BatchNorm2d(filters),
        )

    class Bottleneck(nn.Module):
        def __init__(self, channels, width, stride):
            super().__init__()
            steps = (
                unit(channels, width, 1),
                nn.ReLU(),
                unit(width, width, 3, stride),
                nn.ReLU(),
                unit(width, 4 * width, 1),
            )
            self.main = nn.Sequential(*steps)
            self.side = (
                nn.Identity() if channels == 4 * width else unit(channels, 4 * width, 1, stride)
            )

        def forward(self, x):
            return torch.relu(self.main(x) + self.side(x))

    layers, channels = [unit(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            layers.append(Bottleneck(channels, width, 2 if block == 0 and width > 64 else 1))
            channels = 4 * width
    network = nn.Sequential(
        *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2048, 1000)
    ).eval()
    assert sum(parameter.numel() for parameter in network.parameters()) == 25_557_032
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}, "dynamo": False}
        torch.onnx.export(network, (torch.zeros(1, 3, 224, 224),), tmp_path / "r.onnx", **options)
    exported = workloads.load(tmp_path / "r.onnx", {"batch": [1, 8]})
    assert exported.unresolved == ()
    assert {job.problem.bare for job in exported} == {
        job.problem for job in workloads.load("resnet50")
    }


def test_a_name_that_is_not_utf8(save):
    path = save(model_of([node("Conv", ["x", "w"], ["y"])], (1, 1, 8), w=(1, 1, 3)))
    path.write_bytes(path.read_bytes().replace(b"Conv", b"Co\xffv"))
    with pytest.raises(ct.ArgumentError, match=r"m\.onnx is not .* a name in it is not UTF-8"):
        workloads.load(path)
