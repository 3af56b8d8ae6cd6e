"""Ways to spoil a valid input. Every choice comes from `random`, so a seed gives the same case."""

import copy
import json
import re

LONG = 100_000
"""A repeated piece gets this many characters, at which quadratic time is plain to see."""
WORDS = [*"\"'`\\{}[]()<>,:;=.$#&*!|~-_ \t\n\r\0a10", "\ufeff", "\ufffc", "\u2028", "²", "😀"]
WORDS += ["\\ud83d", "\\u0000", "NaN", "1e999", "-1", "null", "None", "true", "9" * 5000, "x" * 300]
VALUES = [None, True, False, 0, -1, 1.5, 2**70, 10**400, float("nan"), float("inf"), "", " ", "0"]
VALUES += [[], {}, [[]], [{}], [None], [1, "a"], {"": ""}, {"a": [1]}, "[", "{}", '"a"', "\0"]
VALUES += ["~no-such-user/a.png", "x" * 300, "\ud83d", "<image>", "\ufffc", "nan", "1e999"]


def pieces(text):
    return re.findall(r"<[^<>\s]{1,20}>|\[[A-Z_/]+\]|\w+|.", text, re.DOTALL)


def spoiled_text(random, text, others=()):
    """With pieces dropped, swapped, or taken from `others`; and sometimes one repeated."""
    parts = pieces(text)
    for _ in range(random.randint(1, 3)):
        at = random.randint(0, len(parts))
        donor = pieces(random.choice([text, *others]))
        start = random.randint(0, len(donor))
        new = random.choice([[], [random.choice(WORDS)], donor[start:][: random.randint(1, 8)]])
        parts[at : at + random.choice([0, 1, 1, 3, len(parts)])] = new
    if random.randrange(12) == 11:
        at = random.randint(0, len(parts))
        unit = "".join(parts[at : at + random.choice([0, 1, 1, 2, 3, 5, 12])])
        unit = unit or random.choice(WORDS)
        parts[at : random.choice([at, len(parts)])] = [unit * (LONG // len(json.dumps(unit)[1:-1]))]
    return "".join(parts)


def spoiled_value(random, value, others=()):
    """With members dropped, renamed, retyped, wrapped, or taken from `others`."""
    root = [copy.deepcopy(value)]
    for _ in range(random.randint(1, 2)):
        holder, key = random.choice(list(_places(root)))
        donor, name = random.choice(list(_places([random.choice([value, *others])])))
        old, new = holder[key], copy.deepcopy(donor[name])
        match random.randrange(9):
            case 0 if holder is not root:
                del holder[key]
            case 1 if isinstance(holder, dict):
                holder[spoiled_text(random, key)] = holder.pop(key)
            case 2 if isinstance(holder, dict):
                holder[str(name)] = new
            case 3:
                holder[key] = new
            case 4:
                holder[key] = random.choice([[old], {str(name): old}, json.dumps(old), repr(old)])
            case 5 | 6:
                text = old if isinstance(old, str) else json.dumps(old)
                holder[key] = spoiled_text(random, text)
            case _:
                holder[key] = copy.deepcopy(random.choice(VALUES))
    return root[0]


def spoiled_bytes(random, data):
    data = bytearray(data)
    for _ in range(random.randint(1, 3)):
        at, byte = random.randint(0, len(data)), bytes([random.randrange(256)])
        data[at : at + random.choice([0, 1, 1, 1, 1, len(data)])] = byte
    return bytes(data)


def _places(holder):
    for key in holder if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from _places(holder[key])
