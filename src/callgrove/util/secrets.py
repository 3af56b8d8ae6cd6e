"""Recognise episodes' keys and the user's secrets in text, and redact them."""

import json
import logging
import os
import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from functools import cache, lru_cache
from typing import Any
from urllib.parse import quote, quote_plus, unquote

REDACTED = "[key]"
"""It replaces a secret in text that people read."""
WITHHELD = "<secret withheld>"
"""It replaces a secret in what a program reads back. Unlike `[key]`, no real text holds it."""

_EPISODE_KEY = re.compile(r"cg-episode-[0-9a-f]{32}")
# These keys say what they are: episodes', OpenAI's and Anthropic's, Hugging Face's and GitHub's.
_KNOWN_FORMS = re.compile(
    rf"{_EPISODE_KEY.pattern}|(?<![A-Za-z0-9])"
    r"(sk-(?=[\w-]*\d)[\w-]{32,}|(hf|gh[pousr])_[^\W_]{32,}|github_pat_\w{32,})"
)
_URL_PASSWORD = re.compile(r"(://[^\s/:@\"'<>]{0,200}:)(?![{$]|\d+[?#,/])([^\s\"<>]{1,500})(?=@)")
# As in `https://TOKEN@host`, and a connection string's `Password=...;`.
_OTHER_PLACES = re.compile(
    r"https?://(?=[^@/]*\d)([\w-]{12,500})@|(?i:\b(?:password|pwd))=([^\s;]+)"
)
_URL_PARAMETER = re.compile(r"([?&]([\w.-]{1,50})=)([^\s&#\"'<>)\\]+)")
# As in `api_key="..."`, `"X-Api-Key": "..."`, `API_KEY=... agent`, `--api-key ...` or `Bearer ...`.
_NAMED_VALUES = (
    re.compile(r"""(?<![\w-])([\w-]+)["'\]]*(?:: ?str)? ?[:=] ?["']([^"'\n{}]+)["']"""),
    re.compile(r"""(?<![\w-])(--[\w-]+(?=[ =])|[A-Z][A-Z_\d]*(?==))[ =]([^\s"'$(){}]+)(?!\S)"""),
    re.compile(r"""\b(Bearer|[\w]+-[\w-]+(?=:)):? ([\w.~+/=-]+)"""),
)
_SURE_NAME = re.compile(
    r"((api|access|private|secret|auth|subscription)_?keys?|(auth|access|api)_?token|secrets?"
    r"|password|passwd|passphrase|authorization|bearer|cookie|credentials?|(^|_)auth)$"
)
_POSSIBLE_NAME = re.compile(r"(keys?|token|_pass|_pwd|_pat)$")
_NUMBERED = re.compile(r"(_?\d+|_base|_prod|_dev|_test|_live|_old|_new|_backup)+$")
_HARMLESS_NAME = re.compile(
    r"(^|_)((sort|order|group|primary|foreign|partition|split|cache|public|answer)_?keys?"
    r"|(bos|eos|pad|unk|sep|mask|stop|start|end|special|\w*page|next)_?token)$"
)
_FIELD_NAME = re.compile(r"[A-Za-z][a-z]{2,14}([_.][A-Za-z][a-z]{0,14}|[A-Z][a-z]{1,14}){1,3}_?\d?")
_WORDS = re.compile(r"[a-z]{1,20}|[A-Z]+(_[A-Z]+)+")
_PLACEHOLDERS = ("", "any", "dummy", "empty", "none", "not-needed", "unused", "<none>", "<python>")
_LONG, _MIXED, _SHORT = 12, 10, 6
_remembered: set[str] = set()


def new_key() -> str:
    return f"cg-episode-{secrets.token_hex(16)}"


def is_episode_key(key: str) -> bool:
    return bool(_EPISODE_KEY.fullmatch(key))


def remember(value: Any, name: str = "") -> None:
    """From now on, redact the secrets that these settings, or this source code, hold."""
    for own_name, text in _texts(value, name):
        _remembered.update(_secrets_in(own_name, text))
        for pattern in _NAMED_VALUES:
            for inner_name, inner in pattern.findall(text):
                _remembered.update(_secrets_in(inner_name, inner))


def without_keys(value: Any, mark: str = REDACTED) -> Any:
    """Redact text or JSON values. Do it before encoding them, which would escape the secrets."""
    known = _spellings(frozenset(_remembered), frozenset(os.environ.items()))

    def parameter(found: re.Match[str]) -> str:
        is_secret = found[3] != REDACTED and _is_secret(found[2], found[3])
        return found[1] + mark if is_secret else found[0]

    @cache  # Episodes repeat their prompts and tools.
    def redacted(text: str) -> str:
        text = _KNOWN_FORMS.sub(mark, text)
        text = _URL_PARAMETER.sub(parameter, _URL_PASSWORD.sub(rf"\g<1>{mark}", text))
        for secret in known:
            text = text.replace(secret, mark)
        return text

    return _with_texts(value, redacted)


def withheld(parameters: Any, name: str = "") -> Any:
    """Redact a function's parameters by name, which also finds secrets too short to spot."""
    if isinstance(parameters, Mapping):
        return {key: withheld(value, key) for key, value in parameters.items()}
    if isinstance(parameters, list | tuple):
        return [withheld(value, name) for value in parameters]
    # The command line reads a password of digits as a number.
    is_text = isinstance(parameters, str) or (type(parameters) is int and parameters >= 10**5)
    return WITHHELD if is_text and _is_secret(name, str(parameters)) else parameters


def strike_in_logs() -> None:
    """Redact our log records as they are made. A filter would have to be on every logger."""
    make_record = logging.getLogRecordFactory()

    def make_redacted_record(*arguments: Any, **options: Any) -> logging.LogRecord:
        record = make_record(*arguments, **options)
        if str(record.name).startswith("callgrove."):
            record.msg, record.args = without_keys(record.getMessage()), None
        return record

    logging.setLogRecordFactory(make_redacted_record)


def _is_secret(name: str, value: str) -> bool:
    """Judge by name and value, since `KEY` has other meanings, as in `SORT_KEY=customer_name`."""
    name = _NUMBERED.sub("", re.sub(r"\W", "_", name.lower()))
    is_sure = _SURE_NAME.search(name)
    if not (is_sure or _POSSIBLE_NAME.search(name)) or _HARMLESS_NAME.search(name):
        return False
    if value.lower() in _PLACEHOLDERS or (os.path.isabs(value) and os.path.exists(value)):
        return False
    if is_sure:
        return True
    is_field = name.endswith(("key", "keys")) and _FIELD_NAME.fullmatch(value)
    if is_field or _WORDS.fullmatch(value) or re.search(r"\s|^<.*>$|^\[.*\]$", value):
        return False
    return len(value) >= (_MIXED if _is_mixed(value) else _LONG)


def _is_mixed(value: str) -> bool:
    return bool(re.search(r"\d", value) and re.search(r"[A-Za-z]", value))


def _secrets_in(name: str, value: str) -> Iterator[str]:
    found = [unquote(password) for _, password in _URL_PASSWORD.findall(value)]
    found += [unquote(v) for _, key, v in _URL_PARAMETER.findall(value) if _is_secret(key, v)]
    found += ["".join(groups).strip("\"'") for groups in _OTHER_PLACES.findall(value)]
    if _is_secret(name, value := value.strip()):
        found.append(re.sub(r"\A(Bearer|Basic|Token) ", "", value))
    for secret in found:
        # A short word or number, such as the password `postgres`, is also in harmless text.
        if len(secret) >= (_SHORT if _is_mixed(secret) else _LONG):
            yield secret


@lru_cache(maxsize=1)
def _spellings(remembered: frozenset[str], variables: frozenset[tuple[str, str]]) -> list[str]:
    """Each secret as JSON, Python and URLs write it, longest first since one may hold another."""
    found = {WITHHELD}
    for secret in remembered.union(*(_secrets_in(*variable) for variable in variables)):
        quoted = json.dumps(secret), json.dumps(secret, ensure_ascii=False), repr(secret)
        raw = secret.encode(errors="replace")
        found |= {secret, quote(raw), quote_plus(raw), *(text[1:-1] for text in quoted)}
    return sorted(found, key=len, reverse=True)


def _texts(value: Any, name: str) -> Iterator[tuple[str, str]]:
    """Each text in nested settings, with the name that it is under."""
    if isinstance(value, str | int):
        yield name, str(value)
    elif isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _texts(inner, str(key))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _texts(inner, name)


def _with_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {_with_texts(k, change): _with_texts(v, change) for k, v in value.items()}
    if isinstance(value, list | tuple):
        are_numbers = set(map(type, value)) <= {int, float}  # Most of an episode.
        return list(value) if are_numbers else [_with_texts(inner, change) for inner in value]
    return value
