"""How long the stress tests run.

They are quick by default. ``STRESS=1 pytest tests/stress`` runs the long form, and each other
number runs it with other seeds.
"""

import os

import numpy as np

PIECE = int(os.environ.get("STRESS") or 0)


def sized(quick, long):
    return long if PIECE else quick


def seeds(quick, long):
    return range(PIECE * 10**6, PIECE * 10**6 + sized(quick, long))


class Dice:
    def __init__(self, *seed):
        self.generator = np.random.default_rng(seed)

    def below(self, end):
        return int(self.generator.integers(end))

    def pick(self, *values):
        return values[self.below(len(values))]

    def one_in(self, count):
        return self.below(count) == 0
