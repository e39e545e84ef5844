"""Seeded damage to bytes, to text, to JSON values and to protocol buffers."""

import json
import re
from contextlib import suppress

NUMBERS = (0, 1, 2, 3, 5, -1, 4096, 2**31, 2**40 - 1, 2**40, 2**63 - 1, -(2**63))
WORDS = (
    *map(str, NUMBERS),
    *("9" * 400, "9" * 5000, "0x" + "f" * 5000, "1e999", "1e-999", "-0", "1.5", "nan", "NaN"),
    *("Infinity", "true", "null", "~", "''", '""', "[]", "{}", "[[]]", "[[1, 2, 3]]", "[[1], 2]"),
    *("1-4096", "0-0", "same", "full", "complex64", "2024-13-45", "2024-01-01", "\u0663", "\xb2"),
    *("\x1b[2J", "\\u001b", "\\ud800", "\\U99999999", "\0", "\u202e", "x" * 5000, "&a", "*a"),
    *("<<", "!!binary", "? ", "%YAML 9.9", "---", *"\"'#,;:=\\\n\t[]{}"),
)
VALUES = (
    *NUMBERS,
    *(None, True, 0.5, -0.0, 1e-320, 1e18, 1e308, 10**400, float("nan"), [], {}, [[]], [None]),
    *("", " ", "\ud800", "\0", "\x1b[2J", "[/red]", "<script>", "x" * 5000, {"device": 1}),
)


def of_bytes(dice, data):
    start = dice.below(len(data) + 1)
    end = start + dice.pick(1, 1, 2, 8, 64, 4096)
    head, part, tail = data[:start], data[start:end], data[end:]
    flipped = bytes(byte ^ 1 << dice.below(8) for byte in part[:8]) + part[8:]
    middle = dice.pick(b"", flipped, flipped, bytes(len(part)), part * 2, dice.generator.bytes(2))
    return head if dice.one_in(10) else head + middle + tail


def of_text(dice, text):
    """Replace, add or drop a word, a number or a line."""
    pattern = dice.pick(r"\d+", r"\d+", r"\d+", r"\w+", r'"[^"]*"|\[[^[]*?\]', r"\W", r".*\n")
    found = list(re.finditer(pattern, text))
    if not found:
        return text
    match, other = dice.pick(*found), dice.pick(*found)[0]
    new = dice.pick(dice.pick(*WORDS), dice.pick(*WORDS), str(dice.pick(*NUMBERS)), other, "")
    return text[: match.start()] + new + match[0] * dice.one_in(5) + text[match.end() :]


def of_value(dice, value):
    """Return a JSON value with one of its parts changed."""
    if isinstance(value, dict | list) and value and not dice.one_in(12):
        pairs = list(value.items() if isinstance(value, dict) else enumerate(value))
        at = dice.below(len(pairs))
        key, part = pairs[at]
        changed = [(key, of_value(dice, part))]
        renamed = [(of_text(dice, str(key)), part)]
        pairs[at : at + 1] = dice.pick(*[changed] * 5, [], renamed, changed + renamed)
        return dict(pairs) if isinstance(value, dict) else [part for _, part in pairs]
    if isinstance(value, str) and not dice.one_in(3):
        return of_text(dice, value)
    return dice.pick(*VALUES)


def of_json_line(dice, text):
    lines = text.split("\n")
    at = dice.below(len(lines) - 1)
    lines[at] = json.dumps(of_value(dice, json.loads(lines[at])))
    return "\n".join(lines)


def of_message(dice, message):
    """Change, repeat or clear one field of a protocol buffer, at any depth."""
    owner = dice.pick(*_messages(message))
    field, value = dice.pick(*owner.ListFields())
    if not hasattr(value, "append"):
        if field.message_type or field.enum_type or dice.one_in(5):
            owner.ClearField(field.name)
        else:
            with suppress(ValueError):  # out of the field's range
                setattr(owner, field.name, _scalar_like(dice, value))
    elif field.message_type or dice.one_in(2):
        at = dice.below(len(value))
        value.append(value[at]) if dice.one_in(2) else value.pop(at)
    else:
        with suppress(ValueError):
            value[dice.below(len(value))] = _scalar_like(dice, value[0])


def _scalar_like(dice, old):
    if isinstance(old, str):
        return dice.pick("", "x", "w", "y", "Conv", "ConvTranspose", "If", "own", "\x1b[2J")
    if isinstance(old, bytes):
        return of_bytes(dice, old)
    return dice.pick(*NUMBERS)


def _messages(message):
    if message.ListFields():
        yield message
    for field, value in message.ListFields():
        if field.message_type:
            for inner in value if hasattr(value, "append") else [value]:
                yield from _messages(inner)
