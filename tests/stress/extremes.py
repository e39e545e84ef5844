"""Files that would take far more time or memory than their size suggests, each with its name."""

import gzip
import json

from tests.stress import samples

LAYER = "input: [1, 9], filters: 1, kernel: 1"
HEADER, ROW = "n,c,h,w,k,r,s", "1,1,9,9,1,1,1\n"
ACCENTS = "a" + "\u0301\u0316" * 200_000  # normalizing sorts them, one pair at a time


def laughs():
    text = "&a0 [1]"
    for level in range(40):
        text = f"&a{level + 1} [{text}, *a{level}]"
    return text


def repeated_layer(more, count):
    return f"conv: [&a {{{LAYER}, {more}}}" + ", {<<: *a}" * count + "]"


def with_lines(changes):
    line = json.loads(samples.bundle().split("\n")[1])
    records = [{"convtune": 1, "entries": len(changes)}, *(line | change for change in changes)]
    return "".join(json.dumps(record) + "\n" for record in records)


def rejection(number):
    return {"algorithm": f"a{number}", "reason": "wrong", "verifier": 1}


def measurement(number):
    return {"algorithm": f"{number}", "time": 1, "workspace": 0}


def model(nodes, inputs="", functions=""):
    import onnx.parser

    return onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 18, "own": 1]>
        g (float[1,1,8,8] x, float[1,1,3,3] w {inputs}) => (float[] y) {{ {nodes} y = Conv (x, w) }}
        {functions}
    """).SerializeToString()


def doubled_shape():
    steps = (f"s{n + 1} = Concat <axis=0> (s{n}, s{n})" for n in range(40))
    return model(f"s0 = Shape (x) {' '.join(steps)}")


def doubled_rank():
    steps = (f"t{n + 1} = Gather (t{n}, t{n})" for n in range(40))
    return model(" ".join(steps), ", int64[1,1] t0")


def doubled_functions():
    head = '<domain: "own", opset_import: ["": 18, "own": 1]>'
    calls = (
        f"{head} f{n} (i) => (o) {{ a = own.f{n + 1} (i) o = own.f{n + 1} (a) }}" for n in range(40)
    )
    return model("t = own.f0 (x)", functions=" ".join(calls))


EXTREMES = {
    "a dotted key": ("a.toml", lambda: "a." * 100_000 + "a = 1"),
    "a dotted header": ("a.toml", lambda: "[" + "'a'. " * 200_000 + "a]"),
    "many headers": ("a.toml", lambda: "".join(f"[a{n}.b.c]\n" for n in range(2_000_000))),
    "headers up to the limit": ("a.toml", lambda: "".join(f"[{n}.b]\n" for n in range(390_000))),
    "deep TOML": ("a.toml", lambda: "a = " + "[" * 100_000),
    "a long name": (
        "a.toml",
        lambda: samples.TOML.replace("stem", "s" * 10**6).replace("[1, 8]", "'1-4096'"),
    ),
    "a long key": ("a.toml", lambda: "k" * 2_000_000 + " = 1"),
    "many objects": ("a.json", lambda: "[" + "{}," * 10_000_000 + "{}]"),
    "accents in a key": ("a.json", lambda: json.dumps({ACCENTS: 1}, ensure_ascii=False)),
    "accents in a number": ("a.csv", lambda: f"{HEADER}\n" + ROW.replace("9", ACCENTS[:130_000])),
    "aliases as a section": ("a.yaml", lambda: f"? {laughs()}\n: 1"),
    "aliases as a key": ("a.yaml", lambda: f"conv:\n- ? {laughs()}\n  : 1"),
    "an aliased list": ("a.yaml", lambda: repeated_layer(f"batch: [{'1, ' * 4000}1]", 20_000)),
    "an aliased name": (
        "a.yaml",
        lambda: repeated_layer(f"mode: convolution{'_' * 500_000}", 20_000),
    ),
    "repeated batches": ("a.yaml", lambda: repeated_layer("batch: 1-4096", 1000)),
    "many columns": ("a.csv", lambda: HEADER + "," * 500_000 + "name\n" + ROW * 20_000),
    "many empty columns": ("a.csv", lambda: HEADER + "," * 500_000 + "\n" + ROW * 5000),
    "many empty rows": ("a.csv", lambda: HEADER + "\n" * 30_000_000),
    "many torn lines": ("recorded", lambda: samples.recorded() + "{\n" * 15_000_000),
    "many axes": ("recorded", lambda: samples.recorded().replace("x=", "x=" + "9x" * 10**6, 1)),
    "many axes in a bundle": (
        "bundle.jsonl",
        lambda: samples.bundle().replace("x=", "x=" + "99x" * 300_000),
    ),
    "many searches": (
        "bundle.jsonl",
        lambda: with_lines([{"workspace_limit": n} for n in range(4000)]),
    ),
    "many rejections": (
        "bundle.jsonl",
        lambda: with_lines([{"rejections": [rejection(n)]} for n in range(8000)]),
    ),
    "many of both": (
        "bundle.jsonl",
        lambda: with_lines(
            [{"workspace_limit": n, "rejections": [rejection(n)]} for n in range(500)]
        ),
    ),
    "many measurements": (
        "bundle.jsonl",
        lambda: with_lines([{"measurements": list(map(measurement, range(20_000)))}]),
    ),
    "a gzip bomb": ("bundle.jsonl.gz", lambda: gzip.compress(b" " * (2**20 - 1) + b"\n") * 2000),
    "a doubled shape": ("a.onnx", doubled_shape),
    "a doubled rank": ("a.onnx", doubled_rank),
    "doubled functions": ("a.onnx", doubled_functions),
    "a huge rank": ("a.onnx", lambda: model("t = ConstantOfShape (s)", ", int64[2000000000] s")),
    "a huge vector": ("a.onnx", lambda: model("t = Add (s, s)", ", int64[2000000000] s")),
    "a stride of zero": (
        "a.onnx",
        lambda: model("t = MaxPool <kernel_shape=[1,1], strides=[0,0]> (x)"),
    ),
    "a split into none": ("a.onnx", lambda: model("t, u = Split <num_outputs=0> (x)")),
}
