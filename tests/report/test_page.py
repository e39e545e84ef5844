"""The page that ``report`` writes, on tables whose figures are known."""

import html
import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest

from convtune import Measurement, config
from convtune.cache.entry import Entry, Search
from convtune.cache.tiers import open_store
from convtune.core.problem import Epilogue
from convtune.workloads import Job, names
from tests.cli.support import run
from tests.report.support import FIRST, H100, HOSTILE
from tests.support import NEVER


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.rows, self.text, self.in_cell = [], [], "", False
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag == "tr":
            self.rows.append([])
        if tag == "td":
            self.rows[-1].append("")
            self.in_cell = True

    def handle_endtag(self, tag):
        self.in_cell &= tag != "td"

    def handle_data(self, data):
        self.text += data
        if self.in_cell:
            self.rows[-1][-1] += data

    def of_class(self, name):
        return [attributes for _, attributes in self.tags if attributes.get("class") == name]


def store(name, posed, *table):
    blank = Entry.blank(H100, posed.pass_, posed.key)
    open_store(config.current().cache_dir).put(
        blank._replace(searches=(Search("normal", None, table),))
    )
    names.remember(config.current(), [Job(name, posed)])


def report(tmp_path, *options, code=0):
    run("report", "-o", tmp_path / "r.html", *options, code=code)
    return Page((tmp_path / "r.html").read_text())


def test_it_opens_with_the_costliest_layers(tmp_path):
    page = report(tmp_path)
    assert [row[:7] for row in page.rows if row][:2] == [
        ["conv10", "backward_data", "3.00 ms", "74.1%", "3.0 MiB", "1.00\xd7", "only"],
        ["conv1", "forward", "1.05 ms", "25.9%", "8.0 MiB", "1.90\xd7", "lean"],
    ]
    assert "The costliest: conv10 backward_data (74%), conv1 forward (26%)." in page.text


def test_the_reports_totals_and_what_smaller_limits_cost(tmp_path):
    assert [row for row in report(tmp_path).rows if row][2:7] == [
        ["chosen", "4.05 ms", "+0.0%", "8.0 MiB"],
        ["fastest", "4.00 ms", "-1.2%", "32.0 MiB"],
        ["heuristic", "5.00 ms", "+23.5%", "3.0 MiB"],
        ["4.0 MiB", "5.00 ms", "+23.5%", "3.0 MiB"],
        ["2.0 MiB", "cannot serve conv10 backward_data"],
    ]


def test_it_names_the_layers_that_a_given_limit_cannot_serve(tmp_path):
    text = report(tmp_path, "--workspace-limit", "1MiB").text
    assert "A workspace limit of 1.0 MiB cannot serve these layers" in text
    assert "conv10 backward_data, batch 8: needs at least 3.0 MiB" in text
    assert "conv1 forward, batch" not in text


def test_a_far_slower_candidate_is_marked_as_off_the_scale(tmp_path):
    times = {"best": 1e-3, "edge": 8e-3, "far": 0.5}
    table = (Measurement(name, time, 0) for name, time in times.items())
    store("spread", FIRST._replace(pass_="backward_filter"), *table)
    page = report(tmp_path, "--pass", "backward_filter")
    (_, marker), (_, _, edge) = page.of_class("off-scale"), page.of_class("other")  # and the legend
    assert float(re.match(r"M\S+ ([\d.]+)", marker["d"])[1]) < float(edge["cy"]) - 10
    assert "far: 500.00 ms, 0 B (off the scale)" in page.text
    assert "off scale" not in report(tmp_path, "--pass", "forward").text


def test_the_choice_lies_in_the_band_and_the_slow_one_above_it(tmp_path):
    tags = report(tmp_path, "--pass", "forward").tags
    figures = [n for n, (tag, _) in enumerate(tags) if tag == "figure"]
    chart = [a for _, a in tags[figures[0] : [tag for tag, _ in tags].index("section", figures[0])]]
    (band,), (chosen,), others = (
        [a for a in chart if a.get("class") == kind] for kind in ("band", "chosen", "other")
    )
    assert float(band["y"]) < float(chosen["cy"]) < float(band["y"]) + float(band["height"])
    assert float(others[2]["cy"]) < float(band["y"])
    assert float(others[2]["cx"]) < float(chosen["cx"]) < float(others[0]["cx"])


def test_a_bare_twin_is_not_counted_beside_its_layer(tmp_path, cache_dir):
    store("conv1", FIRST._replace(epilogue=Epilogue(bias=True)), Measurement("fused", 7e-3, 0))
    assert ["chosen", "10.00 ms", "+0.0%", "3.0 MiB"] in report(tmp_path).rows


def test_the_page_is_self_contained_and_names_stay_text(tmp_path):
    page = report(tmp_path)
    assert HOSTILE in page.text
    assert [tag for tag, _ in page.tags if tag in ("script", "img", "link")] == ["script"]
    assert not any({"src", "href"} & attributes.keys() for _, attributes in page.tags)


def test_a_workload_picks_and_names_the_layers(tmp_path):
    (tmp_path / "w.csv").write_text("name,n,c,h,w,k,r,s\nrenamed,8,4,9,9,4,3,3\n")
    text = report(tmp_path, tmp_path / "w.csv").text
    assert ("renamed" in text, "conv1" in text, HOSTILE in text) == (True, False, False)
    assert "Where the time goes in w.csv" in text
    assert "Not tuned, and so not counted:renamed backward_filter x=8x4x9x9" in text
    assert "nothing to show" in report(tmp_path, "--device", "cpu", code=1).text
    assert "cannot be written" in run("report", "-o", tmp_path / "none" / "r.html", code=2).stderr


# Drives the page from a frame around it, since the page runs no script but its own.
DRIVER = """<iframe src="r.html" width="420" height="900"></iframe><pre></pre><script>
onload = () => {
  const page = frames[0].document, all = (query) => [...page.querySelectorAll(query)];
  const layers = () => all(".costs")[0].querySelectorAll("tbody tr:not([hidden])");
  const order = () => [...layers()].map((row) => row.cells[0].textContent);
  const click = (name) => (all("button").find((b) => b.textContent == name).click(), order());
  const seen = { title: page.title, start: order(), broken: [], words: 0 };
  seen.wider = page.documentElement.scrollWidth > page.documentElement.clientWidth;
  for (const walk = page.createTreeWalker(page.body, NodeFilter.SHOW_TEXT); walk.nextNode(); )
    for (const word of walk.currentNode.data.matchAll(/\\w+/g)) {
      const range = page.createRange();
      range.setStart(walk.currentNode, word.index);
      range.setEnd(walk.currentNode, word.index + word[0].length);
      const lines = new Set([...range.getClientRects()].map((box) => Math.round(box.top)));
      seen.words += lines.size > 0;
      if (lines.size > 1) seen.broken.push(word[0]);
    }
  seen.sorted = [click("time"), click("workspace"), click("layer")];
  all("#filter")[0].value = "CONV1 lean";
  all("#filter")[0].dispatchEvent(new Event("input"));
  seen.filtered = [order(), all("figure").filter((figure) => figure.offsetParent).length];
  document.querySelector("pre").textContent = JSON.stringify(seen);
};
</script>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_real_browser_sorts_and_filters_and_breaks_no_word(tmp_path):
    long = "model.diffusion_model.output_blocks.transformer_blocks." + "projection" * 6
    store(long, FIRST._replace(pass_="backward_filter"), Measurement("onednn:brgconv", 2e-4, 512))
    report(tmp_path)
    (tmp_path / "driver.html").write_text(DRIVER)
    flags = ["headless", "dump-dom", "no-first-run", "disable-gpu", "disable-quic", "disable-sync"]
    flags += ["disable-background-networking", "disable-component-update"]
    flags += ["allow-file-access-from-files"]
    command = [
        "chromium",
        *(f"--{flag}" for flag in flags),
        f"--user-data-dir={tmp_path / 'profile'}",
    ]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND", *["--no-sandbox"] * (os.geteuid() == 0)]
    command += [(tmp_path / "driver.html").as_uri()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=NEVER)
    seen = json.loads(html.unescape(re.search("<pre>(.*?)</pre>", done.stdout)[1]))
    assert seen["title"] == "convtune report: the cache"  # the hostile name has not run
    assert seen["start"] == ["conv10", "conv1", long]
    by_time, by_workspace, by_name = seen["sorted"]
    assert by_time == [long, "conv1", "conv10"]
    assert by_workspace == by_name == ["conv1", "conv10", long]
    assert seen["filtered"] == [["conv1"], 1]
    assert (seen["broken"], seen["wider"], seen["words"] > 100) == ([], False, True)
