"""Every candidate agrees with PyTorch, over geometry, views, dtype, epilogue and aliasing."""

from math import prod

import pytest

import convtune as ct
from tests.stress.layers import KINDS, random_layer, torch
from tests.stress.scenarios import OPERANDS, Scenario
from tests.stress.support import Dice, seeds
from tests.stress.turns import Turns, kind_of
from tests.support import DTYPES


def draw(seed, operation, **more):
    dice = Dice(seed, list(OPERANDS).index(operation), len(more))
    layer = random_layer(dice, KINDS[seed % len(KINDS)], named_padding=operation != "transpose")
    if operation != "transpose" and dice.one_in(4):
        layer = like_its_input(layer)
    scenario = Scenario(dice, operation, layer, **more)
    scenario.add_epilogue()
    return scenario


def like_its_input(layer):
    """Give y the shape of x, so that they can be one array."""
    w = (layer.x[1], *layer.w[1:])
    return layer._replace(w=w, padding="same", stride=(1,) * len(layer.stride))


@pytest.mark.parametrize("seed", seeds(7, 80))
@pytest.mark.parametrize("operation", OPERANDS)
def test_a_call(device, monkeypatch, counts, operation, seed):
    scenario = draw(seed, operation)
    dice, arena = scenario.dice, scenario.arena
    if not dice.one_in(3):
        scenario.add_out()
    arena.fill()
    expected = scenario.as_given(scenario.expected(scenario.tensors()).numpy(), "out")

    def check(note):
        buffer, arrays = arena.on(device)
        result = scenario.call(arrays, planned=dice.one_in(3))
        assert result is arrays.get("out", result)
        scenario.assert_close(device.host(result), expected, note())
        arena.assert_unchanged(device.host(buffer), but="out")

    turns = Turns(device, dice, monkeypatch)
    for _ in turns:
        check(lambda: turns.running)
        counts[f"calls of {kind_of(turns.running[0])}"] += 1
    if seed % 7 == 3:
        check(lambda: "the winner")
        assert [line["rejections"] for line in ct.cache.entries()] == [[]]
    counts[f"cases on {device.name}"] += 1


@pytest.mark.parametrize("seed", seeds(2, 40))
@pytest.mark.parametrize("operation", ["forward", "transpose"])
def test_gradients(device, monkeypatch, counts, operation, seed):
    scenario = draw(seed, operation, dtypes=DTYPES)
    arena, names = scenario.arena, list(scenario.arena.views)
    scenario.add("dy", scenario.result)
    arena.fill()
    if scenario.options.get("activation") == "relu":
        avoid_the_kink(scenario)
    tensors = {name: tensor.requires_grad_() for name, tensor in scenario.tensors().items()}
    y = scenario.expected(tensors)
    inputs = [tensors[name] for name in names]
    gradients = torch.autograd.grad(y, inputs, tensors["dy"], materialize_grads=True)
    summed = (prod(scenario.result) / scenario.result[1]) ** 0.5
    turns = Turns(device, scenario.dice, monkeypatch)
    for _ in turns:
        buffer, arrays = arena.on(device)
        dy = arrays.pop("dy")
        result, pullback = ct.vjp(scenario.function, **arrays, **scenario.options)
        found = pullback(dy) | {"y": result}
        assert list(found) == [*names, "y"]
        for name, tensor in zip(found, (*gradients, y), strict=True):
            expected = scenario.as_given(tensor.detach().numpy(), name)
            note, size = f"{name} by {turns.running}", summed if name in ("w", "bias") else 1.0
            scenario.assert_close(device.host(found[name]), expected, note, size)
        arena.assert_unchanged(device.host(buffer))
        counts["calls of vjp"] += 1
    counts[f"cases on {device.name}"] += 1


def avoid_the_kink(scenario):
    """Near 0, rounding decides ReLU's slope, so no gradient may arrive there."""
    near = scenario.before_activation(scenario.tensors()).abs().numpy() < 0.1
    view = scenario.arena.views["dy"]
    broadcast = tuple(axis for axis, step in enumerate(view.steps) if not step)
    view.cut(scenario.arena.buffer)[scenario.as_given(near, "dy").any(broadcast, keepdims=True)] = 0
