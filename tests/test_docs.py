"""Every Python example of the README and the manual runs, and every link leads somewhere."""

import doctest
import importlib
import re
from importlib.util import find_spec

import pytest

from tests.support import ROOT, python

MANUAL = sorted((ROOT / "docs").rglob("*.md"))
PAGES = {page: page.read_text(encoding="utf-8") for page in [*sorted(ROOT.glob("*.md")), *MANUAL]}


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def anchors(page):
    prose = re.sub(r"```.*?```", "", PAGES[page], flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [p for p in PAGES if "```python" in PAGES[p]], ids=name_of)
def test_the_examples_run(page, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL)
    code = "\n".join(block for block in blocks if "torchao" not in block or find_spec("torchao"))
    seeds = "np.random.seed(0)\n"
    if "import torch" in code:
        pytest.importorskip("torch")
        seeds += "import torch; torch.manual_seed(0)\n"
    if "import jax" in code and find_spec("jax") is None:
        pytest.skip("needs JAX")
    # In a namespace of its own, so that a page must import what it uses.
    python(seeds + "exec(sys.argv[1], {})", code, cwd=tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (page.parent / file).resolve() if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\]\((docs/[\w/-]+\.md)", PAGES[ROOT / "README.md"]))
    assert listed == {name_of(page) for page in MANUAL}


def test_pages_that_messages_and_comments_name_exist():
    named = {
        name
        for folder in ("bench", "convtune", "examples", "tests")
        for suffix in ("py", "h", "cpp", "cu")
        for path in (ROOT / folder).rglob(f"*.{suffix}")
        for name in re.findall(r"docs/[\w/-]+\.md", path.read_text(encoding="utf-8"))
    }
    assert named and named <= {name_of(page) for page in MANUAL}


@pytest.mark.parametrize(
    "name",
    [
        ".".join(path.relative_to(ROOT / "convtune").with_suffix("").parts).removesuffix(
            ".__init__"
        )
        for path in sorted((ROOT / "convtune").rglob("*.py"))
        if ">>> " in path.read_text(encoding="utf-8")
    ],
)
def test_the_examples_in_docstrings(name, tmp_path, monkeypatch):
    if name.startswith("torch"):
        pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    failed, attempted = doctest.testmod(importlib.import_module(f"convtune.{name}"))
    assert attempted and not failed
