from collections import Counter

import pytest

from tests.stress.support import PIECE

_counts = Counter()


@pytest.fixture
def counts():
    """What the tests have covered. The long form prints it."""
    return _counts


def pytest_terminal_summary(terminalreporter):
    if PIECE:
        for name, count in sorted(_counts.items()):
            terminalreporter.write_line(f"{count:>12,} {name}")
