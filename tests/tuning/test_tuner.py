"""What the tuner remembers: no outdated choice, and nothing that the program has dropped."""

import gc
import weakref

import pytest

import convtune as ct
from convtune import backends, config
from convtune.tuning.select import lookup
from convtune.tuning.tuner import tuner
from tests.support import problem, random


@pytest.fixture(autouse=True)
def untuned(cache_dir):
    ct.configure(on_miss="heuristic")


@pytest.mark.parametrize("other_thread", ["chooses too", "changes the cache"])
def test_no_choice_escapes_a_change_of_the_cache(other_thread, monkeypatch):
    key = backends.host(), problem("forward", (1, 2, 9), (2, 2, 3)), config.current()
    choices, choose = [], lookup.without_entry

    def overtaken(*arguments):
        monkeypatch.setattr(lookup, "without_entry", choose)
        if other_thread == "chooses too":
            choices.append(tuner.select(*key))
        else:
            tuner.forget()
        return choose(*arguments)

    monkeypatch.setattr(lookup, "without_entry", overtaken)
    choices.append(tuner.select(*key))
    if other_thread == "chooses too":
        tuner.forget()
    assert not any(choice.ready for choice in choices)


def test_a_plan_that_was_called_can_be_freed():
    x, w = random((1, 2, 9)), random((2, 2, 3))
    plan = ct.plan_forward(x, w)
    plan(x, w)
    plan = weakref.ref(plan)
    gc.collect()
    assert plan() is None
