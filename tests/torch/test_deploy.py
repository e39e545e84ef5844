"""An optimized module away from its model: saved, loaded, standing in, and in forked workers."""

import copy
import gc
import inspect
import io
import pickle
import sys
import types
import weakref
from multiprocessing.reduction import ForkingPickler

import pytest

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.export import Dim  # noqa: E402

import convtune as ct  # noqa: E402
import convtune.torch as ctt  # noqa: E402
from convtune.core import heap  # noqa: E402
from convtune.torch import saving  # noqa: E402
from convtune.torch.capture import listing  # noqa: E402
from convtune.tuning.search import gradual  # noqa: E402
from tests.support import counting, python  # noqa: E402
from tests.torch.networks import Net, block, conv, same  # noqa: E402

pytestmark = pytest.mark.usefixtures("untuned", "without_gradients")
FREE = (({0: Dim.AUTO, 2: Dim.AUTO},),)
LIBRARY = """
import collections, dataclasses, enum, torch

Pair = collections.namedtuple("Pair", "mean kind")
Kind = enum.Enum("Kind", "DAY NIGHT", module=__name__)

class Output(collections.OrderedDict): pass

@dataclasses.dataclass(slots=True)
class Config:
    labels: dict

class Model(torch.nn.Conv2d):
    task = "tagging"

    def forward(self, x, scale=1.0, mask=None):
        self.calls += 1
        y = super().forward(x) * scale + self.calls
        return Output(logits=y, pair=Pair(y.mean(), Kind.NIGHT))
"""


def image(batch=2, height=9, channels=3):
    return torch.randn(batch, channels, height, 9)


def written(module, **options):
    torch.save(module, file := io.BytesIO(), **options)
    return file.getvalue()


def loaded(data, **options):
    return torch.load(io.BytesIO(data), weights_only=False, **options)


def rewritten(fast):
    """Return what the rewrites made of each graph."""
    return [inspect.getsource(v.program._forward.func) for v in fast._graphs._variants]


@pytest.fixture
def library(monkeypatch):
    monkeypatch.setitem(sys.modules, "their_models", module := types.ModuleType("their_models"))
    exec(LIBRARY, vars(module))
    return module


def theirs(library):
    model = library.Model(3, 4, 3)
    model.config, model.calls = library.Config({0: "cat"}), 0
    return model


def test_a_loaded_module_is_rewritten_alike_and_serves_the_same_sizes():
    model = block()
    fast = ctt.optimize(model, image(), dynamic_shapes=(({0: Dim("n", max=4), 2: Dim.AUTO},),))
    data = written(fast)
    again = loaded(written(loaded(data)))
    assert rewritten(again) == rewritten(fast)
    for x in (image(), image(1, 20), image(4, 6)):
        same(again(x), model(x))
    with pytest.raises(ct.ArgumentError, match=r"shape\[0\] is 5"):
        again(image(5))
    assert b"convtune.torch.graph" not in data and b"convtune.torch.capture" not in data


def test_a_free_size_stays_free_if_the_examples_is_one():
    model = conv(3)
    again = loaded(written(ctt.optimize(model, image(1), dynamic_shapes=FREE[0])))
    graph = listing.graph_module(again._graphs.source["variants"][0]["graph"]).graph
    assert str(graph.find_nodes(op="placeholder")[0].meta["val"].shape[0]) != "1"
    same(again(x := image(3)), model(x))


def test_subgraphs_and_sizes_that_depend_on_values_are_saved():
    def forward(m, x):
        y = torch.cond(x.sum() > 0, torch.sin, torch.cos, (m.layer(x),))
        return y[x[:, 0, 0, 0] > 0] * (x.shape[2] / 2), torch.arange(x.shape[0], device=x.device)

    model = Net(forward, layer=conv(3))
    again = pickle.loads(pickle.dumps(ctt.optimize(model, image(), dynamic_shapes=FREE)))
    for x in (image(3, 5).abs(), -image().abs()):
        with torch.compiler.set_stance("force_eager"):
            same(again(x), model(x))


def test_it_loads_without_the_models_code_and_goes_on_from_its_state(library):
    model, x = theirs(library), image()
    fast = ctt.optimize(model, x)
    same(fast(x), model(x))
    data, expected = written(fast), model(x)
    same(loaded(data)(x), expected)
    del sys.modules["their_models"]
    again = loaded(data)
    assert (again.config.labels, again.task, again.dtype) == ({0: "cat"}, "tagging", torch.float32)
    resaved, found = written(again), again(x)
    same([found["logits"], found[1].mean], [expected["logits"], expected["pair"].mean])
    assert found["pair"].kind.name == "NIGHT"
    sys.modules["their_models"] = library
    same(loaded(resaved)(x), expected)


def test_it_stands_in_for_the_model(library):
    model, x = theirs(library), image()
    fast = ctt.optimize(model, x=x, mask=None)
    assert (fast.config, fast.device, fast.out_channels) == (model.config, x.device, 4)
    for args, kwargs in [((x,), {}), ((x, 1.0, None), {}), ((), {"scale": 1.0, "x": x})]:
        same(fast(*args, **kwargs), model(*args, **kwargs))
    for args, kwargs in [((x, 2.0), {}), ((x,), {"x": x}), ((x,), {"mask": x}), ((), {})]:
        with pytest.raises(ct.ArgumentError, match="example"):
            fast(*args, **kwargs)
    for name in ("calls", "reset_parameters"):  # the count would be stale
        with pytest.raises(AttributeError, match=f"has no {name}"):
            getattr(fast, name)


def test_a_default_is_not_assumed_where_the_model_can_tell(library):
    model, x = theirs(library), image()
    model.register_forward_pre_hook(lambda _, a, k: ((a[0] + len(k),), k), with_kwargs=True)
    with pytest.raises(ct.ArgumentError, match="not arranged"):
        ctt.optimize(model, x)(x, mask=None)


def test_what_cannot_be_saved_or_loaded_is_named(monkeypatch):
    model, x, seen = conv(3), image(), {}
    fast = ctt.optimize(model, x)
    with pytest.raises(ct.ArgumentError, match="old format"):
        monkeypatch.setattr(saving, "_PROBE", [7] * 64)  # freed memory may hold the usual one
        loaded(written(fast, _use_new_zipfile_serialization=False))
    restore, (form,), _ = fast.__reduce_ex__(2)
    with pytest.raises(ct.ArgumentError, match="newer convtune"):
        restore(form | {"format": saving.FORMAT + 1})
    with pytest.raises(ct.ArgumentError, match=r"operator mine\.conv2d"):
        restore(form | {"pickle": form["pickle"].replace(b"aten.", b"mine.")})
    model.register_forward_hook(lambda _, __, y: seen.update(y=y))
    with pytest.raises(ct.ArgumentTypeError, match=r"writes to seen\['y'\]"):
        written(ctt.optimize(model, x))


def test_map_location_moves_the_graphs_devices_too():
    model = Net(lambda m, x: x * m.scale + torch.ones(9, device=x.device), scale=torch.ones(9))
    again = loaded(written(ctt.optimize(model, image())), map_location="meta")
    assert again.device.type == again(image().to("meta")).device.type == "meta"


def test_sending_it_to_another_process_moves_none_of_its_memory():
    model, x = block(), image()
    fast = ctt.optimize(model, x)
    held = fast._graphs.source["weights"]["values"].values()
    addresses = [w.data_ptr() for w in held]
    same(pickle.loads(ForkingPickler.dumps(fast))(x), model(x))
    assert addresses == [w.data_ptr() for w in held]


def counter():
    def forward(m, x):
        m.count.add_(1)
        return m.body(x) * m.count + m.alias.sum()

    model = Net(forward, body=block(), count=torch.zeros(1))
    with torch.enable_grad():
        model.alias = model.body.second.bias[:2]
    return model


@pytest.mark.parametrize("passage", [lambda m: m, lambda m: pickle.loads(pickle.dumps(m))])
def test_the_state_dict_is_the_models_and_loads_both_ways(passage):
    model, other, x = (
        nn.Sequential(conv(3, 3), counter()),
        nn.Sequential(conv(3, 3), counter()),
        image(),
    )
    parent = passage(nn.Sequential(copy.deepcopy(model[0]), ctt.optimize(model[1], x)))
    same(parent(x), model(x))
    torch.testing.assert_close(parent.state_dict(), model.state_dict(), rtol=0, atol=0)
    for value in parent[1].state_dict().values():
        value.zero_()
    twin = copy.deepcopy(parent)
    parent.load_state_dict(other.state_dict())
    same([parent(x), twin(x)], [other(x), model(x)])
    torch.testing.assert_close(parent.state_dict(), other.state_dict(), rtol=0, atol=0)


def test_loading_refuses_what_it_cannot_follow():
    model = Net(
        lambda m, x: m.hooked(m.layer(x))[: int(m.rows)],
        layer=conv(3),
        hooked=conv(),
        rows=torch.tensor(1),
    )
    model.hooked.register_load_state_dict_post_hook(lambda *_: None)
    fast, own = ctt.optimize(model, x := image()), model.state_dict()
    fast.load_state_dict(own)
    for key, value, cause in [
        ("rows", torch.tensor(2), "rows, because its value was built into"),
        ("hooked.bias", torch.ones(8), "hooked.bias, because the model's own code"),
        ("layer.bias", torch.ones(1), r"layer.bias is of shape \(1,\)"),
    ]:
        with pytest.raises(ct.ArgumentError, match=cause):
            fast.load_state_dict(own | {"layer.weight": torch.ones(8, 3, 3, 3), key: value})
    with pytest.raises(RuntimeError, match=r'(?s)Missing.*"rows".*Unexpected.*"other"'):
        fast.load_state_dict({"other": torch.ones(1)})
    same(fast(x), model(x))


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")  # in PyTorch 2.11's load
def test_an_exported_program_brings_its_example_and_its_free_axes():
    model = block()
    program = torch.export.export(model, (image(),), dynamic_shapes=(({0: Dim("n", max=4)},),))
    torch.export.save(program, file := io.BytesIO())
    fast = ctt.optimize(torch.export.load(file))
    assert len(fast._graphs.steps) == 3 and fast.state_dict().keys() == model.state_dict().keys()
    for module in (fast, loaded(written(fast)), ctt.optimize(program, image(3))):
        for x in (image(1), image(4)):
            same(module(x), model(x))
        with pytest.raises(ct.ArgumentError, match=r"shape\[0\] is 5"):
            module(image(5))


def test_by_default_another_size_is_tuned_only_once_it_recurs(monkeypatch):
    fast = ctt.optimize(model := conv(3), image(), dynamic_shapes=FREE[0])
    ct.configure(on_miss=None, effort="quick")
    monkeypatch.setattr(gradual, "SHARE", 1e6)
    with counting() as grown:
        for height in (9, *range(10, 30), *[30] * (gradual.RECURS - 1)):
            same(fast(x := image(2, height)), model(x))
    assert grown.tuned == 1  # the example
    with counting() as grown:
        for _ in range(1000):
            fast(x)
    assert grown.tuned == 1 and grown.hits
    with ct.settings(on_miss="tune"), counting() as grown:
        fast(image(2, 40))
    assert grown.tuned == 1


def test_folding_keeps_no_second_copy_of_a_filter():
    def forward(m, x):
        return m.norm(m.layer(x)), m.other(m.layer(x))

    model = Net(forward, layer=conv(3), norm=nn.BatchNorm2d(8), other=nn.BatchNorm2d(8))
    fast = ctt.optimize(model.requires_grad_(False), x := image())
    same(fast(x), model(x))
    kept = fast._graphs.source["weights"]["values"]["layer.weight"]
    assert [step.weight.data_ptr() for step in fast._graphs.steps] == [kept.data_ptr()] * 2


def test_outgrown_buffers_go_back_to_the_system(monkeypatch):
    model = nn.Sequential(nn.Conv2d(3, 64, 1), nn.Conv2d(64, 1, 1))
    fast = ctt.optimize(model, image(), dynamic_shapes=FREE[0])
    trims = []
    monkeypatch.setattr(heap, "trim", lambda: trims.append(height))
    for height in (9, 10, 2000, 2001, 2001, 50):
        fast(image(2, height))
    assert trims == [2001]


def test_deleting_it_frees_its_memory_without_a_collection():
    fast = ctt.optimize(block(), x := image())
    gc.collect()
    fast(x)
    held = [step._filter for step in fast._graphs.steps]
    held += [*fast._graphs.source["weights"]["values"].values(), fast._graphs._trimmer]
    references = list(map(weakref.ref, held))
    del fast, held
    assert not any(reference() is not None for reference in references)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's counts of pages")
def test_a_forked_worker_shares_the_packed_filters(tmp_path):
    torch.save(
        ctt.optimize(nn.Conv2d(1024, 1024, 3), image(1, 3, 1024), dynamic_shapes=({2: Dim.AUTO},)),
        tmp_path / "m",
    )
    code = f"""
import os, psutil, torch
ct.configure(on_miss="nearest")
fast = torch.load({str(tmp_path / "m")!r}, weights_only=False)
fast(torch.ones(1, 1024, 3, 9))
if not os.fork():
    for height in (3, 4):
        fast(torch.ones(1, 1024, height, 9)).square().sum()
    os._exit(psutil.Process().memory_full_info().uss > 1024 * 1024 * 9 * 4)
assert os.wait()[1] == 0
"""
    python(code)
