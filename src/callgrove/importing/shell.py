"""Read a shell script for the words of its commands. Nothing in it is run.

Variables, arrays, here-documents and sums are followed. What only running could tell, such as
`$1` or `$(date)`, stays in the word between `UNKNOWN` marks.
"""

import ast
import operator
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from callgrove.errors import InputError

UNKNOWN = "\x00"
LONGEST = 1_000_000
"""Of a script, and of what one of its variables holds."""
_NESTED = r"\((?:[^()]|\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\))*\)"
_EXPANSION = rf"\${_NESTED}|\$\{{(?:[^{{}}]|\{{[^{{}}]*\}})*\}}|\$(?:[A-Za-z_]\w*|[\d@*#?])|`[^`]*`"
_PART = re.compile(
    rf"""\$'(?P<ansi>(?:\\.|[^'\\])*)'|'(?P<single>[^']*)'|"(?P<double>(?:{_EXPANSION}|\\.|[^"\\])*+)"
    |(?P<expansion>{_EXPANSION})|\\(?P<escaped>.)|(?P<plain>[^\s'"\\;&|<>()])""".replace(
        "\n    ", ""
    ),
    re.DOTALL,
)
_TOKEN = re.compile(
    r"(?P<skip>[^\S\n]+|\\[^\S\n]*\n|#[^\n]*|`#[^`]*`)"
    r"|<<-?\s*(?P<quote>['\"]?)(?P<mark>\w+)['\"]?[^\n]*\n(?P<body>.*?)\n\s*(?P=mark)\b"
    r"|(?P<redirect>[\d&]?[<>]+&?[^\S\n]*[^\s;|]*)|(?P<end>[\n;&|])|(?P<bracket>[()])"
    rf"|(?P<word>(?:{re.sub(r'[(][?]P<[a-z]+>', '(?:', _PART.pattern)})++)",
    re.DOTALL,
)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.Mod: operator.mod,
}
_OPENING, _CLOSING = ("if", "case", "for", "while", "until"), ("fi", "esac", "done")
_KEYWORDS = ("then", "else", "do", "export", "local", "readonly", "declare", "-a", "{", "}")


@dataclass
class Script:
    commands: list[list[str]] = field(default_factory=list)
    variables: dict[str, list[str]] = field(default_factory=lambda: {"HOME": ["~"], "PWD": ["."]})
    conditional: set[str] = field(default_factory=set)
    """Variables that are set under an `if` or in a loop. Each has its last value."""
    used: set[str] = field(default_factory=set)

    def expand(self, word: str, *, split: bool = True) -> list[str]:
        words = [""]
        for part in _PART.finditer(word):
            kind, text = str(part.lastgroup), part[str(part.lastgroup)]
            if kind == "expansion" and split:
                first, *rest = re.split(r"\s+", " ".join(self._value(text)))
            elif re.fullmatch(r"\$@|\$\{(@|\w+\[@\])\}", text) and kind == "double":
                first, *rest = self._value(text) or [""]
            elif kind in ("double", "expansion"):
                first, rest = self._in_quotes(text), []
            elif kind == "ansi":
                first, rest = text.replace("\\n", "\n").replace("\\t", "\t"), []
            else:
                first, rest = "" if (kind, text) == ("escaped", "\n") else text, []
            words[-1:] = words[-1] + first, *rest
        _check_length(sum(map(len, words)))
        return [word for word in words if word] if split else [" ".join(words)]

    def assign(self, name: str, values: list[str], *, adding: bool, conditional: bool) -> None:
        self.variables[name] = self.variables.get(name, []) * adding + values
        _check_length(sum(map(len, self.variables[name])))
        self.conditional |= {name} if conditional else set()

    def _in_quotes(self, text: str) -> str:
        length = 0

        def replaced(found: re.Match[str]) -> str:
            nonlocal length
            value = (
                found[0][1:].strip("\n") if found[0][0] == "\\" else " ".join(self._value(found[0]))
            )
            _check_length(length := length + len(value))
            return value

        return re.sub(rf'\\[\n"$\\`]|{_EXPANSION}', replaced, text)

    def _value(self, expansion: str) -> list[str]:
        if expansion in ("$(pwd)", "`pwd`"):
            return ["."]
        if expansion.startswith("$((") and (number := self._sum(expansion[3:-2])) is not None:
            return [str(number)]
        pattern = r"\$\{?(\w+|[@*])(?:\[[@*]\])?(?::?([-=])(.*)|(//?)([^/]*)/(.*))?\}?"
        if found := re.fullmatch(pattern, expansion.removesuffix("}"), re.DOTALL):
            name, has_default, default, slashes, old, new = found.groups()
            self.used.add(name)
            if name in "@*":  # Its own arguments, of which it is given none.
                return []
            if has_default and not any(self.variables.get(name, ())):
                return [self._in_quotes(default.strip("\"'"))]
            if (values := self.variables.get(name)) is not None:
                count = 1 if slashes == "/" else -1
                if slashes:
                    _check_length(sum(value.count(old) for value in values) * len(new))
                return [value.replace(old, new, count) for value in values] if slashes else values
        return [UNKNOWN + re.sub(r"\s+", "_", expansion) + UNKNOWN]

    def _sum(self, text: str) -> int | None:
        def value(node: ast.expr) -> int:
            if isinstance(node, ast.BinOp):
                result = _OPERATORS[type(node.op)](value(node.left), value(node.right))
                return result if abs(result) < 2**63 else int("too large")
            return int(
                self._value(f"${node.id}")[0] if isinstance(node, ast.Name) else ast.unparse(node)
            )

        with suppress(SyntaxError, ValueError, LookupError, ZeroDivisionError, MemoryError):
            return value(ast.parse(self._in_quotes(text).strip(), mode="eval").body)
        return None


def read_script(text: str) -> Script:
    _check_length(len(text))
    script, depth = Script(), 0
    for words in _statements(text.replace("\r\n", "\n")):
        while words and isinstance(words[0], str) and words[0] in _KEYWORDS:
            words.pop(0)
        depth += bool(words) and (words[0] in _OPENING) - (words[0] in _CLOSING)
        while words and (found := _ASSIGNMENT.fullmatch(str(words[0]))):
            name, plus, value = found.groups()
            if words[1:2] and isinstance(array := words[1], list):
                values, words = [w for word in array for w in script.expand(word)], words[2:]
            else:
                values, words = script.expand(value, split=False), words[1:]
            script.assign(name, values, adding=bool(plus), conditional=depth > 0)
        flat = [w for word in words for w in ([word] if isinstance(word, str) else word)]
        if flat[:1] == ["read"] and len(flat) > 2:  # read -r -d '' NAME <<EOF
            script.assign(
                flat[-2], script.expand(flat[-1], split=False), adding=False, conditional=False
            )
        elif flat:
            script.commands.append([w for word in flat for w in script.expand(word)])
    return script


def _statements(text: str) -> Iterator[list[str | list[str]]]:
    """Words as they are written, with the items of an array as one list."""
    words: list[str | list[str]] = []
    array: list[str] | None = None
    place = 0
    while place < len(text):
        if not (token := _TOKEN.match(text, place)):
            if text[place:].strip() == "\\":
                break
            line = text.count("\n", 0, place) + 1
            raise InputError(f"Line {line} has a quote that is never closed. Close it.")
        place = token.end()
        if token["word"]:
            (words if array is None else array).append(token["word"])
        elif token["mark"]:
            body = token["body"].replace('"', '\\"')
            words.append(f"'{token['body']}'" if token["quote"] else f'"{body}"')
        elif token["bracket"] == "(" and words and str(words[-1]).endswith("="):
            words.append(array := [])
        elif token["bracket"] == ")" and array is not None:
            array = None
        elif (token["end"] or token["bracket"]) and array is None:
            yield words
            words = []
    yield words


def _check_length(length: int) -> None:
    if length > LONGEST:
        raise InputError(f"The script is over the limit of {LONGEST:,} characters, once expanded.")
