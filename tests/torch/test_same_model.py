"""An optimized model gives what the model would have given, or is refused by name."""

import copy
import functools
import itertools
import random
import threading
import types
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest

import convtune as ct

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.export import Dim  # noqa: E402

import convtune.torch as ctt  # noqa: E402
from tests.torch.networks import Net, compiled, conv, same  # noqa: E402

F = nn.functional
FREE_BATCH = {"dynamic_shapes": {"inputs": ({0: Dim.AUTO},)}}
pytestmark = [
    pytest.mark.usefixtures("untuned", "without_gradients"),
    pytest.mark.filterwarnings("error::convtune.torch.ConversionWarning"),
]


def image(batch=2, size=5):
    return torch.randn(batch, 8, size, size)


def follows(model, example, inputs, **options):
    """Check consecutive calls, and that the model itself stays as it was."""
    reference, untouched = copy.deepcopy(model), copy.deepcopy(model)
    fast = ctt.optimize(model, example, **options)
    for x in inputs:
        same(fast(x), reference(x))
    for x in inputs[:3]:
        same(model(x), untouched(x), exactly=True)
    return fast


def on_a_plain_object(m, x):
    y = m.layer(x if m.state.prev is None else x + m.state.prev)
    m.state.prev = y
    return y


def counts(m, x):
    m.n += 1
    return m.layer(x) * m.n


def counts_to_seven(m, x):
    m.n += 1
    return m.layer(x) if m.n % 7 else -m.layer(x)


def through_data(m, x):
    y = m.layer(x + m.kept)
    m.kept.data = y
    return y


def masks_its_weight(m, x):
    m.layer.weight.data *= m.mask
    return m.layer(x)


def changes_a_buffers_shape(m, x):
    y = m.layer(x) + m.kept.mean()
    m.kept = torch.cat([m.kept, y])[-9:]
    return y


def changes_a_buffers_dtype(m, x):
    y = m.layer(x) + 1000 * m.kept.float()
    m.kept = x.bfloat16()
    return y


def updates_statistics(m, x):
    y = F.batch_norm(m.layer(x), m.mean, m.variance, training=True)
    return y + m.mean.view(-1, 1, 1)


def writes_to_a_plain_tensor(m, x):
    m.state.total[0].add_(x)
    return m.layer(m.state.total[0])


def keeps_a_window(m, x):
    m.state.window.append(x * 2)
    return m.layer(sum(m.state.window))


def fills_a_dict(m, x):
    y = m.layer(x) + m.state.found.get("last", 0)
    m.state.found["last"] = x + 1
    return y


def counts_in_a_tensor(m, x):
    m.count += 1
    return m.layer(x) * m.count


def fills_a_ring(m, x):
    m.kept[m.n] = x[0]
    m.n = (m.n + 1) % len(m.kept)
    return m.layer(m.kept)


STATEFUL = [on_a_plain_object, counts, counts_to_seven, through_data, masks_its_weight]
STATEFUL += [changes_a_buffers_shape, changes_a_buffers_dtype, updates_statistics, fills_a_dict]
STATEFUL += [writes_to_a_plain_tensor, keeps_a_window, counts_in_a_tensor, fills_a_ring]


def stateful(forward):
    state = types.SimpleNamespace(prev=None, total=(image(),), window=deque(maxlen=2), found={})
    buffers = {"kept": image(), "mean": torch.zeros(8), "variance": torch.ones(8)}
    buffers |= {"mask": torch.rand(8, 8, 3, 3), "count": torch.tensor(0)}
    return Net(forward, layer=conv(), state=state, n=0, **buffers)


@pytest.mark.parametrize("forward", STATEFUL)
def test_state_is_kept_whatever_holds_it(forward):
    follows(stateful(forward), image(), [image() for _ in range(16)])


def test_a_stream_takes_chunks_of_any_length_and_a_copy_is_another_stream():
    def forward(m, x):
        x = F.pad(x, (2, 0)) if m.tail is None else torch.cat([m.tail, x], 2)
        m.tail, m.position = x[..., -2:], m.position + x.shape[2] - 2
        return m.layer(x) + m.position

    model = Net(forward, layer=nn.Conv1d(4, 4, 3), tail=None, position=0)
    free = {"inputs": ({0: Dim.AUTO, 2: Dim.AUTO},)}
    unused = ctt.optimize(model, torch.randn(2, 4, 6), dynamic_shapes=free)
    for batch in (1, 3):
        fast, reference = copy.deepcopy(unused), copy.deepcopy(model)
        for length in (5, 1, 20, 2):
            same(fast(x := torch.randn(batch, 4, length)), reference(x))
    with pytest.raises(ct.ArgumentError, match=r"self.tail.shape\[0\] is 3"):
        fast(torch.randn(2, 4, 6))
    assert len({id(step.weight) for v in fast._graphs._variants for step in v.program.steps}) == 1


def test_a_counter_may_pass_a_distant_limit():
    def forward(m, x):
        m.n += 1
        return x if m.n < 1500 else -x

    fast = ctt.optimize(Net(forward, n=0), x := torch.ones(()))
    assert sum(fast(x) for _ in range(1600)) == 1499 - 101


def test_an_example_may_be_empty_along_a_free_axis():
    model = Net(lambda m, x: m.layer(torch.cat([x, m.last])), layer=conv(), last=image())
    follows(model, image(0), [image(batch) for batch in (0, 1)], **FREE_BATCH)


def test_several_threads_may_optimize():
    models, x = [conv() for _ in range(3)], image()
    with ThreadPoolExecutor(3) as pool:
        made = list(pool.map(ctt.optimize, models, [x] * 3))
    same([fast(x) for fast in made], [model(x) for model in models])


def test_a_table_that_is_made_again_for_each_new_size():
    def forward(m, x):
        if m.shape != x.shape:
            m.shape, m.grid = x.shape, torch.arange(x.shape[-1])
        return m.layer(x) + m.grid

    inputs = [image(batch) for batch in (2, 3, 3, 1, 1, 4)]
    follows(Net(forward, layer=conv(), shape=None, grid=None), image(), inputs, **FREE_BATCH)


def test_the_result_may_be_the_models_own_container():
    def forward(m, x):
        m.features.clear()
        m.features["first"] = m.layer(x)
        return m.features

    follows(Net(forward, layer=conv(), features={}), image(), [image(), image()])


def test_calls_from_four_threads_are_all_counted():
    fast = ctt.optimize(stateful(counts_in_a_tensor), x := image())
    first = fast(x)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(fast, [x] * 1998))
    same(fast(x), 2000 * first)


def test_a_hook_stores_each_calls_value_and_nothing_before():
    model, store = nn.Sequential(conv(), nn.ReLU(), conv()), {}
    model[0].register_forward_hook(lambda layer, inputs, y: store.update(first=y))
    model.lock = threading.Lock()
    fast = ctt.optimize(model, image())
    ctt.workload(model, image())
    assert store == {}
    for x in (image(), image()):
        fast(x)
        found = store["first"]
        model(x)
        same(found, store["first"])


def test_a_hook_may_use_its_module_as_a_key():
    model, store = nn.Sequential(conv(), nn.ReLU()), {}
    names = {model[0]: "first"}
    model[0].register_forward_hook(lambda layer, _, y: store.update({layer: y, names[layer]: -y}))
    ctt.optimize(model, image())(x := image())
    found = dict(store)
    model(x)
    same(found, store)
    assert names == {model[0]: "first"}


def test_a_hook_on_all_modules_stores_nothing_before_the_first_call():
    model, store = conv(), {}
    with nn.modules.module.register_module_forward_hook(lambda *call: store.update(y=call[2])):
        fast = ctt.optimize(model, image())
    assert store == {}
    same(fast(x := image()), model(x))


def test_a_cached_function_is_left_with_real_tensors():
    table = functools.cache(lambda size: torch.arange(size))
    follows(Net(lambda m, x: m.layer(x) + table(5), layer=conv()), image(), [image()])


def test_a_tensor_outside_the_model_is_written_to_only_by_calls():
    model, total = conv(), torch.zeros(())
    model.register_forward_pre_hook(lambda _, xs: xs[0] * total.add_(1))
    fast = ctt.optimize(model, x := image())
    assert total == 0
    same([fast(x), fast(x)], [model._conv_forward(n * x, *model.parameters()) for n in (1, 2)])
    assert total == 2


def test_a_closure_on_the_model_reaches_the_copy():
    model = Net(lambda m, x: m.layer(x) + m.last, layer=conv(), last=image())
    model.layer.register_forward_pre_hook(lambda _, xs: setattr(model, "last", model.last + xs[0]))
    last, fast = model.last, ctt.optimize(model, image())
    results = [fast(x := image()), fast(x)]
    assert model.last is last
    same(results, [model(x), model(x)])


CALLS = [0]


def counts_in_a_global(m, x):
    CALLS[0] += 1
    return m.layer(x) * CALLS[0]


def test_a_global_counter_goes_on_counting():
    CALLS[0] = 0
    model, x = Net(counts_in_a_global, layer=conv()), image()
    fast = ctt.optimize(model, x)
    assert CALLS == [0]
    same([fast(x), fast(x)], [model.layer(x), 2 * model.layer(x)])
    assert CALLS == [2]


def writes_to_numpy(m, x):
    m.array[0] += 1
    return m.layer(x) * (m.array[0] > 50).item()


def decays(m, x):
    m.rate *= 0.5
    return m.layer(x) * m.rate


REFUSED = {
    "do not repeat": lambda m, x: m.layer(x) + torch.tensor(np.random.rand(5), dtype=x.dtype),
    "results do not repeat": lambda m, x: m.layer(x) * (random.random() < 0.5),
    "changes self.counter": lambda m, x: m.layer(x) * (next(m.counter) > 50),
    "changes self.array": writes_to_numpy,
    "changes self.history": lambda m, x: m.history.append(x) or m.layer(x),
    "changes self.rate": decays,
    "changes self.local": lambda m, x: setattr(m.local, "last", x) or x,
    "another shape": lambda m, x: setattr(m.layer.bias, "data", x) or x,
    "not the same model": lambda m, x: m.layer(x) + torch.compiler.is_exporting(),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_a_graph_cannot_follow_is_refused_and_the_model_is_untouched(cause):
    parts = {"counter": itertools.count(), "array": np.zeros(1), "history": [], "rate": 1.0}
    model = Net(REFUSED[cause], layer=conv(), local=threading.local(), **parts)
    with pytest.raises(ct.ArgumentError, match=f"{cause}.*convert"):
        ctt.optimize(model, image())
    assert (next(model.counter), model.array[0], model.history, model.rate) == (0, 0, [], 1)
    assert not vars(model.local)
    assert type(ctt.convert(model)(image())) is torch.Tensor or cause == "another shape"


def test_numpys_numbers_that_reach_nothing_are_no_cause_to_refuse():
    model = Net(
        lambda m, x: x if np.random.rand() < 0.5 and m.training else m.layer(x), layer=conv()
    )
    follows(model, image(), [image()])


@dataclass(slots=True)
class Cache:
    ring: torch.Tensor
    past: torch.Tensor | None = None


def test_arguments_are_written_to_as_the_model_writes_to_them():
    def forward(m, x, cache):
        cache.ring[0] += m.layer(x.relu_())
        cache.past = x + 1 if cache.past is None else torch.cat([cache.past, x])
        return cache.past.sum(0) + cache.ring.sum(0), cache

    model, caches = Net(forward, layer=conv()), [Cache(torch.zeros(2, 2, 8, 5, 5)) for _ in "ab"]
    x = image()
    fast = ctt.optimize(model, x, caches[0])
    assert caches[0].past is None and not caches[0].ring.any() and x.min() < 0
    for _ in range(5):
        ours, theirs = (x := image()), x.clone()
        found, expected = fast(ours, caches[0]), model(theirs, caches[1])
        assert found[1] is caches[0]
        same((found, ours), (expected, theirs))
    with pytest.raises(ct.ArgumentError, match=r"inputs\[0\] and inputs\[1\].ring share memory"):
        fast(caches[0].ring[1], caches[0])


def dropout_is_an_alias(m, x):
    z = F.dropout(y := m.layer(x), 0.5, m.training)
    z += 1
    return y * z


@pytest.mark.parametrize("make", [ctt.optimize, compiled])
@pytest.mark.parametrize("forward", [dropout_is_an_alias, masks_its_weight])
def test_writes_reach_every_alias(make, forward):
    model = stateful(forward)
    reference, fast = copy.deepcopy(model), make(model, image())
    for x in (image(), image()):
        same(fast(x), reference(x))


AT_ONE = {
    "branch": lambda m, x: m.layer(x) if x.shape[0] > 1 else -m.layer(x),
    "squeeze": lambda m, x: m.layer(x).mean((2, 3), keepdim=True).squeeze().softmax(0),
    "squeeze and view": lambda m, x: (y := m.layer(x).squeeze(0)).view(y.shape[0], -1),
}


@pytest.mark.parametrize("example", [1, 2])
@pytest.mark.parametrize("name", AT_ONE)
def test_a_free_batch_may_be_one(name, example):
    inputs = [image(batch) for batch in (1, 2, 5)]
    follows(Net(AT_ONE[name], layer=conv()), image(example), inputs, **FREE_BATCH)


def test_free_axes_may_be_one_together():
    def forward(m, x):
        return m.layer(x).flatten(2).transpose(1, 2).reshape(-1, 8)

    inputs = [image(batch, size) for batch in (1, 3) for size in (1, 2, 4)]
    free = {"inputs": (dict.fromkeys((0, 2, 3), Dim.AUTO),)}
    follows(Net(forward, layer=conv(stride=2)), image(), inputs, dynamic_shapes=free)


def test_an_input_may_be_so_short_that_one_position_is_left():
    model = Net(lambda m, x: m.layer(x).squeeze(2), layer=nn.Conv1d(2, 4, 8, stride=4))
    inputs = [torch.randn(2, 2, length) for length in (8, 11, 12, 30)]
    follows(model, inputs[-1], inputs, dynamic_shapes={"inputs": ({2: Dim.AUTO},)})


def test_a_wrong_graph_for_an_invented_size_refuses_only_that_size():
    model = Net(lambda m, x: x if x.shape[0] > 1 else x + torch.compiler.is_exporting())
    fast = follows(model, image(), [image(3)], **FREE_BATCH)
    with pytest.raises(ct.ArgumentError, match=r"shape\[0\] is 1"):
        fast(image(1))


def test_a_derived_size_and_its_bounds():
    free = ({2: 2 * Dim("half", min=2, max=9) + 1},)
    inputs = [torch.randn(2, 8, height, 5) for height in (5, 19)]
    fast = follows(conv(), torch.randn(2, 8, 7, 5), inputs, dynamic_shapes=free)
    for height in (8, 21):
        with pytest.raises(ct.ArgumentError, match=rf"shape\[2\] is {height}"):
            fast(torch.randn(2, 8, height, 5))


def test_a_size_on_the_other_side_of_a_branch_is_refused_by_name():
    model = Net(lambda m, x: m.layer(x) if x.shape[0] < 9 else x, layer=conv())
    fast = follows(model, image(), [image(8)], **FREE_BATCH)
    with pytest.raises(
        ct.ArgumentError, match=r"shape\[0\] is 9.*only if.*<= 8.*optimize the model"
    ):
        fast(image(9))


def test_an_axis_that_the_model_fixes_is_named_at_capture():
    model = nn.GRU(4, 3, batch_first=True)
    with pytest.warns(ctt.ConversionWarning, match="fixes axis 1 of input at"):
        free = ({0: Dim.AUTO, 1: Dim.AUTO},)
        fast = ctt.optimize(model, torch.randn(2, 3, 4), dynamic_shapes=free)
    same(fast(x := torch.randn(5, 3, 4)), model(x))
    with pytest.raises(ct.ArgumentError, match="the model's code depends on it"):
        fast(torch.randn(2, 7, 4))


def test_a_free_integer_and_a_nan_are_arguments_like_others():
    model = Net(
        lambda m, x, count, fill: m.layer(x).clamp(min=0).fmin(x * fill) * count, layer=conv()
    )
    free = {"inputs": (None, Dim.AUTO, None)}
    fast = ctt.optimize(model, x := image(), 3, float("nan"), dynamic_shapes=free)
    same(fast(x, 8, float("nan")), model(x, 8, float("nan")))


def test_autocast_must_be_as_it_was_for_the_example():
    model, x = ctt.convert(nn.Sequential(conv(padding_mode="reflect"), conv())), image()
    plain = ctt.optimize(model, x)
    with torch.autocast("cpu", torch.bfloat16):
        cast, expected = ctt.optimize(model, x), ctt.revert(copy.deepcopy(model))(x)
        same([cast(x), model(x), compiled(model)(x)], [expected] * 3)
        with pytest.raises(ct.ArgumentError, match=r"autocast is torch.bfloat16, but was off"):
            plain(x)
    with pytest.raises(ct.ArgumentError, match="autocast is off"):
        cast(x)


def test_a_parent_of_an_optimized_child_can_be_optimized():
    model = nn.Sequential(conv(), stateful(counts_in_a_tensor))
    parent = nn.Sequential(model[0], ctt.optimize(model[1], x := image()))
    fast = ctt.optimize(parent, x)
    for _ in range(2):
        same([fast(x), parent(x)], [model(x)] * 2)


def test_a_filter_that_reuses_its_own_terms_is_computed_once():
    def forward(m, x):
        w = m.w
        for _ in range(40):  # 4 ** 40 paths lead from the filter to the weight
            w = 1.5 * w - 0.5 * w @ w.T @ w
        return F.conv2d(x, w.view(8, 8, 1, 1))

    follows(Net(forward, w=nn.Parameter(torch.randn(8, 8) / 8)), image(), [image()])


def test_sizes_may_come_from_integers_in_buffers():
    def forward(m, x):
        extra = torch.ceil(x.shape[-1] / m.stride).long() * m.stride - x.shape[-1]
        return m.layer(F.pad(x, (0, extra)) if extra > 0 else x)

    follows(Net(forward, layer=conv(), stride=torch.tensor(4)), image(), [image()])


ORDINARY = {
    "cond": lambda m, x: torch.cond(x.sum() > 0, m.layer.forward, lambda x: -m.layer(x), (x,)),
    "own generator": lambda m, x: m.layer(x) + torch.randn(x.shape, generator=m.generator),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_what_export_captures_is_not_refused(name):
    if name == "own generator" and torch.__version__ < "2.13":
        pytest.skip("this release's export takes no generator")
    model = Net(ORDINARY[name], layer=conv(), generator=torch.Generator())
    follows(model, x := image(), [x, -x])


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript")
def test_parts_in_torchscript():
    model = nn.Sequential(torch.jit.trace(conv(), image()), torch.jit.script(conv()))
    same(ctt.optimize(model, image())(x := image()), model(x))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_an_encoders_padding_is_as_in_pytorch():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1).eval()
    x, masks = torch.randn(2, 3, 4), torch.zeros(3, 2, 3, dtype=torch.bool)
    masks[1, 0, 2] = masks[2, 0, 1] = True
    fast = ctt.optimize(model, x, None, masks[0])
    for mask in masks:
        same(fast(x, None, mask), model(x, None, mask))


def test_one_filter_serves_different_layers():
    def forward(m, x):
        w = m.layer.weight
        y = F.conv_transpose2d(F.conv2d(x, w), w)
        return y, F.conv2d(y, w, stride=2), F.conv2d(torch.cat([x, y], 1), w, groups=2)

    follows(Net(forward, layer=conv()), image(), [image()])


def test_a_model_that_magnifies_rounding_is_no_cause_to_refuse():
    def forward(m, x):
        y = m.norm(m.layer(x))
        return (1e5 * y).sin(), (1e5 * y).long()

    ctt.optimize(Net(forward, layer=conv(), norm=nn.BatchNorm2d(8)), image(), **FREE_BATCH)


@pytest.mark.filterwarnings("ignore")
def test_the_advice_for_a_quantized_model_works():
    quantization = pytest.importorskip("torch.ao.quantization")
    model = nn.Sequential(conv(), nn.Linear(5, 5))
    quantized = quantization.quantize_dynamic(model, {nn.Linear})
    with pytest.raises(ct.ArgumentError, match=r"such as 1.*its other submodules"):
        ctt.optimize(quantized, x := image())
    expected, quantized[0] = quantized[0](x), ctt.optimize(quantized[0], x)
    same(quantized[0](x), expected)
    assert quantized(x).shape == x.shape


@pytest.mark.parametrize("make", [ctt.optimize, compiled])
def test_the_profiler_has_a_row_for_each_step(make):
    model = nn.Sequential(conv(), conv(), nn.GroupNorm(2, 8), nn.ConvTranspose2d(8, 8, 2))
    fast = make(model, x := image())
    fast(x)
    with torch.profiler.profile(acc_events=True) as profile:
        fast(x)
    rows = [event.name for event in profile.events() if event.name.startswith("convtune::conv")]
    assert rows == [*["convtune::conv_forward"] * 2, "convtune::conv_backward_data"]


def test_strides_and_identity_are_refused_only_where_the_model_notices_them():
    x, y = image(), image()
    last = x.contiguous(memory_format=torch.channels_last)
    plain = Net(lambda m, x, y: m.layer(x) + y, layer=conv())
    same(ctt.optimize(plain, x, y)(last, last), plain(last, last))
    writes = Net(lambda m, x, y: m.layer(x.contiguous().add_(1)) + x, layer=conv())
    for example, other in ((x, last), (last, x)):
        fast = ctt.optimize(writes, example, y)
        same(fast(example.clone(), y), writes(example.clone(), y))
        with pytest.raises(ct.ArgumentError, match=r"depend on the strides of inputs\[0\]"):
            fast(other, y)
    asks = Net(lambda m, x, y: m.layer(x) if x is y else m.layer(x) + y, layer=conv())
    fast = ctt.optimize(asks, x, x)
    same(fast(x, y), asks(x, y))
    with pytest.raises(ct.ArgumentError, match="given twice"):
        fast(x, x)
