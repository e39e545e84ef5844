"""``optimize`` on the graphs of torchao's PT2E flow."""

import io
from collections import Counter

import pytest

import convtune as ct
from convtune.backends.cpu.compiled import launches
from tests.support import python

torch = pytest.importorskip("torch")
pytest.importorskip("torchao")

from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402

import convtune.torch as ctt  # noqa: E402
from convtune.torch.capture.agreement import Rounding  # noqa: E402
from convtune.torch.graph.quantized import coding, convolution  # noqa: E402
from tests.torch.quantized import layer_differences, quantized  # noqa: E402

pytestmark = [
    pytest.mark.skipif(not launches.has_layers("int8"), reason="needs the compiled kernels"),
    pytest.mark.filterwarnings("ignore"),  # torchao's own
]
OPERATORS = torch.ops.quantized_decomposed


@pytest.fixture(autouse=True)
def no_searches():
    ct.configure(on_miss="heuristic")
    torch.manual_seed(0)


class Classifier(nn.Module):
    """A block of a ResNet, and one of a MobileNet."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 24, 5, 2, 2), nn.BatchNorm2d(24), nn.ReLU())
        self.main, self.shortcut = nn.Conv2d(24, 40, 3, padding=1), nn.Conv2d(24, 40, 1)
        depthwise = nn.Conv2d(72, 72, 3, padding=1, groups=72, bias=False)
        layers = nn.Conv2d(40, 72, 1), nn.ReLU6(), depthwise, nn.ReLU6(), nn.Conv2d(72, 40, 1)
        self.inverted, self.head = nn.Sequential(*layers), nn.Linear(40, 10)

    def forward(self, x):
        x = F.max_pool2d(self.stem(x), 3, 2, 1)
        x = F.relu(self.main(x) + self.shortcut(x))
        return self.head(F.adaptive_avg_pool2d(x + self.inverted(x), 1).flatten(1))


class Unusual(nn.Module):
    """It has activations that do not commute with a scale, and layers without an 8-bit kernel."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(3, 8, 1)
        self.grouped = nn.Conv2d(16, 16, 3, padding=2, dilation=2, groups=4)
        self.up, self.line = nn.ConvTranspose2d(16, 6, 2, 2), nn.Conv1d(6, 6, 3)
        self.rows, self.last = nn.Linear(6, 20), nn.Linear(20, 4, bias=False)

    def forward(self, x):
        y = torch.cat([F.silu(self.first(x)), F.hardswish(self.second(x))], 1)
        y = F.avg_pool2d(y * self.grouped(y).sigmoid(), 3, 2, 1)
        rows = self.line(self.up(y).flatten(2)).transpose(1, 2)
        return self.last(F.gelu(self.rows(rows)))


def graph_of(kind, family="x86"):
    x = 9 * torch.randn(2, 3, 20, 24)
    return quantized(kind().eval(), [x], family), x


def assert_within_a_step(graph, x):
    for layer in layer_differences(graph, x):
        assert layer.max() <= 1 and layer.count_nonzero() <= 1 + layer.numel() // 50


def operators_of(call):
    call()
    with torch.profiler.profile() as profile:
        call()
    return Counter(event.name for event in profile.events())


@pytest.mark.parametrize(
    ("kind", "family"), [(Classifier, "x86"), (Classifier, "arm"), (Unusual, "x86")]
)
def test_each_layer_is_within_one_step(kind, family):
    assert_within_a_step(*graph_of(kind, family))


def test_activations_stay_in_8_bits_and_a_saved_module_loads_without_torchao(tmp_path):
    graph, x = graph_of(Classifier)
    optimized = ctt.optimize(graph, x)
    ran = operators_of(lambda: optimized(x))
    ours = {name[10:]: count for name, count in ran.items() if name.startswith("convtune::")}
    assert ours == {"quantize": 1, "conv_forward": 7, "maximum": 1, "average": 1}
    assert not any("quantized_decomposed" in name or "aten::conv" in name for name in ran)
    y = optimized(x)
    assert (y - graph(x)).abs().max() < 0.02 * y.abs().max()
    problems = [job.problem for job in ctt.workload(optimized, x)]
    assert [problem.dtypes for problem in problems] == [("uint8", "int8", "uint8")] * 6
    torch.save((optimized, x, y), tmp_path / "saved.pt")
    code = """
        import torch
        ct.configure(on_miss="heuristic")
        optimized, x, y = torch.load(sys.argv[1], weights_only=False)
        print(optimized(x).equal(y), "torchao" in sys.modules)
    """
    assert python(code, tmp_path / "saved.pt").split() == ["True", "False"]


def requantized(x, scale, zero_point=0, dtype=torch.int8, bounds=None):
    given = scale, zero_point, *(bounds or (torch.iinfo(dtype).min, torch.iinfo(dtype).max)), dtype
    return OPERATORS.dequantize_per_tensor(OPERATORS.quantize_per_tensor(x, *given), *given)


class Written(nn.Module):
    """A quantized graph as other quantizers may give it. ``rest`` follows its convolution."""

    def __init__(self, rest, weight_zero_point=0):
        super().__init__()
        self.rest, self._zero_point = rest, weight_zero_point
        self.register_buffer("w", torch.randint(-128, 128, (9, 9, 3, 1, 3), dtype=torch.int8))

    def forward(self, x):
        x = requantized(x, 0.03, -9)
        w = OPERATORS.dequantize_per_tensor(self.w, 0.007, self._zero_point, -128, 127, torch.int8)
        return self.rest(F.conv3d(x, w, padding=(1, 0, 1)), x)


ENDINGS = {
    "ReLU6 within the range": lambda y, x: requantized(F.relu6(y), 0.047),
    "leaky ReLU": lambda y, x: requantized(F.leaky_relu(x + y, 0.2), 0.071, 20),
    "a residual of another dtype": lambda y, x: requantized(y + x, 0.093, 130, torch.uint8),
    "a narrow range": lambda y, x: requantized(y, 0.031, bounds=(-100, 90)),
    "a sum of quantized operands": lambda y, x: requantized(
        (requantized(y, 0.11) + x).relu(), 0.07
    ),
    "a result with two readers": lambda y, x: requantized(y, 0.11) * y,
    "pooling that changes the scale": lambda y, x: requantized(F.max_pool3d(x, 2), 0.047),
    "bytes that are only moved": lambda y, x: requantized(torch.cat([x, x], 2), 0.03, -9),
    "a strided vector": lambda y, x: requantized(y[0, 0, 0, :, 0], 0.11) + 1,
    "one number": lambda y, x: requantized(y[0, 0, 0, 0, 0], 0.11) + 1,
    "16 bits": lambda y, x: requantized(y, 0.37, dtype=torch.int16),
}


@pytest.mark.parametrize("name", [*ENDINGS, "weights with a zero point"])
def test_other_forms_of_a_graph(name):
    model = Written(ENDINGS.get(name, ENDINGS["leaky ReLU"]), 5 * (name not in ENDINGS))
    x = torch.randn(2, 9, 4, 5, 6)
    assert_within_a_step(torch.export.export(model, (x,)).module(), x)


def test_free_sizes_and_new_weights():
    model, other = (Written(ENDINGS["leaky ReLU"]) for _ in range(2))
    free = ({0: torch.export.Dim.AUTO, 4: torch.export.Dim.AUTO},)
    optimized = ctt.optimize(model, torch.randn(2, 9, 4, 5, 6), dynamic_shapes=free)
    optimized.load_state_dict(other.state_dict())
    torch.save(optimized, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for batch, width in ((3, 11), (1, 2), (2, 6)):
        x = torch.randn(batch, 9, 4, 5, 2 * width)[..., ::2]
        torch.testing.assert_close(loaded(x), other(x), rtol=0, atol=0.0711)


def test_bytes_that_come_back_unchanged_are_still_a_copy():
    class Again(nn.Module):
        def forward(self, q):
            given = 0.1, 3, 0, 255, torch.uint8
            x = OPERATORS.dequantize_per_tensor(q, *given)
            return OPERATORS.quantize_per_tensor(x.flatten(1), *given)

    q = torch.randint(256, (2, 3, 4), dtype=torch.uint8)
    again = ctt.optimize(Again(), q)(q)
    assert again.equal(q.flatten(1)) and again.data_ptr() != q.data_ptr()


@pytest.mark.cudnn
def test_on_a_gpu_the_graph_runs_in_float32(torch_gpu):
    model, x = Written(ENDINGS["leaky ReLU"]), torch.randn(2, 9, 4, 5, 6)
    optimized = ctt.optimize(model, x, cuda_graphs=False)
    assert [job.problem.dtype for job in ctt.workload(optimized, x)] == ["float32"]
    torch.testing.assert_close(optimized(x), model(x), rtol=0, atol=0.0711)


def test_torch_compile():
    model, x = Written(ENDINGS["a sum of quantized operands"]), torch.randn(2, 9, 4, 5, 6)
    compiled = torch.compile(model, backend="convtune", fullgraph=True)
    torch.testing.assert_close(compiled(x), model(x), rtol=0, atol=0.141)


@pytest.mark.parametrize("fault", ["a missing ReLU6", "a wrong scale", "a wrong zero point"])
def test_a_wrong_rewrite_is_refused(monkeypatch, fault):
    def wrongly(node):
        x, right = coding.dequantized(node)
        wrong = {"scale": right.scale * 1.1} if "scale" in fault else {"zero_point": -8}
        return x, right._replace(**wrong)

    if "ReLU6" in fault:
        monkeypatch.setattr(convolution, "_can_round", lambda *_: True)
    else:
        monkeypatch.setattr(convolution, "dequantized", wrongly)
    model = Written(lambda y, x: requantized(F.relu6(y), 0.031, -128))
    with pytest.raises(ct.ArgumentError, match="is off by"):
        ctt.optimize(model, torch.randn(2, 9, 4, 5, 6))


def test_the_check_allows_for_a_step_only_after_a_sum_and_also_with_a_dynamic_scale():
    x, scale, zero_point = torch.randn(40, 40), torch.ones(1).double(), torch.zeros(1).long()

    def quantize(values):
        return OPERATORS.quantize_per_tensor(values, scale, zero_point, -128, 127, torch.int8)

    with Rounding(1):
        before, after = quantize(x), quantize(x @ x)
    assert before.equal(quantize(x))
    assert (after - quantize(x @ x)).abs().max() == 1
