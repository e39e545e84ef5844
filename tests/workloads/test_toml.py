import numpy as np
import pytest

import convtune as ct
from convtune import workloads
from convtune.core.problem import Epilogue
from convtune.workloads.expansion import on_device
from tests.support import ROOT, problem

LAYER = "[[conv]]\nname = 'one'\ninput = [4, 8, 8]\nfilters = 6\nkernel = 3\n"


@pytest.fixture
def load(tmp_path):
    def load_text(text, **overrides):
        path = tmp_path / "w.toml"
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return workloads.load([path], overrides).jobs

    return load_text


def test_without_defaults(load):
    passes = ["forward", "backward_data", "backward_filter"]
    assert [job.problem for job in load(LAYER)] == [
        problem(p, (1, 4, 8, 8), (6, 4, 3, 3)) for p in passes
    ]


def test_a_layer_beats_the_defaults_and_an_option_beats_both(load):
    text = (
        "[defaults]\nbatch = [2, 3]\npasses = 'forward'\ndtype = 'float64'\n"
        + LAYER
        + "dtype = ['float16']\n"
    )
    assert [(j.problem.x[0], j.problem.dtype) for j in load(text)] == [
        (2, "float16"),
        (3, "float16"),
    ]
    assert [
        (j.problem.x[0], j.problem.dtype) for j in load(text, batch=[5], dtype=["bfloat16"])
    ] == [(5, "bfloat16")]


def test_an_epilogue_also_warms_the_bare_convolution_and_repeats_count_once(load):
    jobs = load(LAYER + "bias = true\nactivation = 'relu'\nresidual = true\n" + LAYER)
    assert [job.problem.epilogue for job in jobs] == [
        Epilogue(False, True, True, "relu"),
        *[Epilogue()] * 3,
    ]


@pytest.mark.parametrize(
    ("line", "has_tf32", "setting", "expected"),
    [
        ("", True, None, [False, True]),
        ("", False, None, [False]),
        ("", True, True, [True]),
        ("allow_tf32 = false", True, None, [False]),
        ("dtype = 'float16'", True, None, [False]),
    ],
)
def test_float32_is_covered_with_and_without_tf32(load, line, has_tf32, setting, expected):
    jobs = on_device(load(LAYER + line, passes=["forward"]), has_tf32, setting)
    assert [job.problem.tf32 for job in jobs] == expected


@pytest.mark.parametrize(
    "data",
    [
        LAYER.replace("\n", "\r\n").encode("utf-8-sig"),
        LAYER.encode("utf-16"),
        b"# \xe9\n" + LAYER.encode(),
        LAYER.replace("\n", "\r").encode(),
    ],
)
def test_files_as_editors_save_them(load, data):
    assert load(data) == load(LAYER)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no layers"),
        (LAYER.replace("[[conv]]", "[conv]"), "double brackets"),
        (LAYER.replace("conv", "convs"), "did you mean 'conv'"),
        (LAYER + "kernel = 5\n", "not valid TOML.*line 6"),
        (b"\x89PNG\r\n\x1a\n\0\0", "not valid TOML.*line 1"),
        (LAYER + "strides = 2", r"\(one\).*did you mean 'stride'"),
        ("[defaults]\nbatch = 0\n" + LAYER, r"defaults.*batch has 0"),
        (LAYER.replace("filters = 6\n", ""), "filters must be given"),
        (LAYER + "batch = []", "batch is empty"),
        (LAYER + "dtype = 'int4'", "dtype has 'int4'"),
        (LAYER + "bias = 'maybe'", "true or false"),
        (LAYER + "groups = 4", "does not divide the 6 channels of filters"),
        (LAYER + "dilation = 9", "spans 19 cells"),
        (LAYER + "stride = [1, 1, 1]", "stride has 3 values"),
        (LAYER + "output_padding = 1", "transposed = true"),
        (LAYER + "transposed = true\nactivation = 'relu'", "no activation"),
        (LAYER + "negative_slope = nan", "negative_slope is nan"),
        (LAYER + "negative_slope = true", "negative_slope is True"),
        (LAYER + "frozen = true\ndtype = 'complex64'", "cannot be frozen"),
        ("conv = [1]", "expected a table"),
    ],
)
def test_a_mistake_is_named_with_its_place(load, text, message):
    with pytest.raises(ct.ArgumentError, match=message) as caught:
        load(text)
    assert "w.toml" in str(caught.value)


def test_resnet50_has_the_networks_own_convolutions():
    """Walk the architecture, and check the walk against its published 23.5 million weights."""
    layers, channels, size = [(3, 224, 64, 7, 2)], 64, 56
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1
            layers += [
                (channels, size, width, 1, 1),
                (width, size, width, 3, stride),
                (width, size // stride, 4 * width, 1, 1),
            ]
            layers += [(channels, size, 4 * width, 1, stride)] * (block == 0)
            channels, size = 4 * width, size // stride
    assert np.sum([c * k * r * r for c, _, k, r, _ in layers]) == 23_454_912
    expected = {
        problem(pass_, (n, c, h, h), (k, c, r, r), padding=r // 2, stride=s)
        for c, h, k, r, s in layers
        for n in (1, 8)
        for pass_ in ("forward", "backward_data", "backward_filter")
    }
    assert {job.problem for job in workloads.load([ROOT / "configs/resnet50.toml"])} == expected
