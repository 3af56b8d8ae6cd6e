"""Tell what a reply asks the user for. The words are English."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from callgrove.chat.schemas import arguments_of, followed
from callgrove.chat.tools import tool_name
from callgrove.data.missing_arguments import Needed, declared, fields_in
from callgrove.data.words import keywords, spelled, stems
from callgrove.records import Message, Tool

_GIVE = (
    "provide|give|tell|share|specify|send|enter|supply|confirm|clarify|indicate|state|include|list"
    "|describe|choose|select|let (?:me|us) know"
)
_REQUEST = re.compile(
    rf"(?:\b(?:please|kindly|you|just)\b(?: \w+)?? |^\W*)(?:{_GIVE})\b|, please\W*$"
    r"|\b(?:I|we)(?:'ll|'d| will| would| still| just| also| first| do)* "
    r"(?:need|(?:like|have) to know)\b"
    r"|\b(?:missing|requires?|lacks?|(?:is|are) (?:\w+ )?(?:required|needed))\b"
    r"|(?:\bcannot|can't|unable)\b.*\bwithout\b|(?:\bnot|n't) (?:been )?(?:provided?|given?|specif)"
    r"|\b(?:invalid|incorrect|must (?:be|match|follow))\b"
    r"|(?:\bnot|n't) (?:\w+ ){0,4}(?:valid|correct|match)\b",
    re.IGNORECASE,
)
_INTERROGATIVE = re.compile(
    r"\b(?:what|which|when|where|who|whom|whose|how|(?:can|could|do|would|may|have) (?:you|I))\b",
    re.IGNORECASE,
)
_STATEMENT = re.compile(r"\b(?:is|are|was|were|has|have|will)\b", re.IGNORECASE)
_NOT_A_REQUEST = re.compile(
    r"\b(?:anything|something|what) else\b|\b(?:other|more|further|any) questions\b"
    r"|\bif you (?:need|want|would like|'d like)\b(?!.*\bplease (?!let))|\bfeel free\b"
    r"|\d{3}\w* (?:is|are) missing"
    r"|^\W*(?:would you like|do you (?:want|need)|shall I|should I|did you know)\b"
    r"|\bhow (?:else )?(?:can|may) I (?:help|assist)\b"
    r"|(?:\bnot|n't|\bno|\bnever) (?:\w+ )?(?:need|require|missing|tell|give me)"
    r"|\bno\b.*\b(?:is|are) (?:required|needed|missing)",
    re.IGNORECASE,
)
_CLAIM = re.compile(
    r"\b(?:(?:has|have) (?:\w+ )?been|I have|I've|was|were) (?:\w+ly |already |now )?"
    r"(?!provided|specified|given|included|mentioned|entered|asked|not|need|missed|received)"
    r"(?:\w+ed|sent|set|made|found|done|paid)\b|\bsuccessful|^\W*(?:all )?done\b"
    r"|\bhere (?:is|are) (?:your|the result)",
    re.IGNORECASE,
)
_CONDITION = re.compile(r"\b(?:once|after|when|if|until|before|to|no)\b", re.IGNORECASE)
_BULLET = re.compile(r"\s*(?:[-*•]|\d+[.)])\s+")
_EXAMPLES = re.compile(r"\([^()]*\)|\b(?:e\.g\.|i\.e\.|for example|for instance).*", re.IGNORECASE)
_ASIDE = re.compile(r"\W*(?:to|so|in order|for|before|once|because|as|if|I|we)\b", re.IGNORECASE)
_PURPOSE = re.compile(
    r"\b(?:so|in order|because|you(?:'d| would)? (?:like|want|wish)|(?<!need )to)\b"
)
_PREPOSITION = re.compile(r"(?<!me )(?<!us )\b(?:of|for|in|on|at|from|with|about|that|you)\b")
_INFINITIVE = re.compile(r"(?:^\W*|\b(?:want|like|need|wish|have|able) )to\b", re.IGNORECASE)
_OPTIONAL = re.compile(r"\b(?:optional(?:ly)?|if (?:any|you))\b", re.IGNORECASE)

_VAGUE = keywords(
    "detail information info data value parameter param argument input list specific specified "
    "additional more following necessary exact few couple thing bit further desired relevant"
)
_POLITE = keywords(
    f"{_GIVE} please kindly sure course certainly okay ok yes great thanks thank sorry apologies "
    "however unfortunately hi hello first just still need require missing lack help happy glad "
    "assist proceed request like want know seems looks function tool api use get mind there "
    "wish prefer without valid invalid correct incorrect check again try once then now"
)
_SYNONYMS = [
    keywords(group)
    for group in (
        "id identifier number code reference",
        "location city place address",
        "period range window frame timeframe duration",
        "amount quantity count number num",
        "content body text message",
        "name title",
    )
]
_IMPLIED = {
    r"\bwhen\b": "date time",
    r"\bwhat day\b": "date",
    r"\bwhere\b(?!.*\b(?:from|live)\b)": "location destination",
    r"\bwhere\b.*\bfrom\b|\bfrom where\b": "origin source",
    r"\bwho(?:m|se)?\b": "recipient name",
    r"\bhow long\b": "length duration",
    r"\bhow (?:many|much)\b": "amount",
    r"\bhow old\b": "age",
}
_COMMON = frozenset[str]().union(*_SYNONYMS)
_IDENTIFYING = keywords("id name type")
_MOST_STRAY_WORDS = 4
"""A phrase with more unfamiliar words than this is taken for a list of guesses."""
_MOST_CHARACTERS = 4000


@dataclass(frozen=True)
class Question:
    """How a reply compares with the arguments that it should ask for."""

    asks: bool
    """It asks the user for something, and does not claim to have done the work."""
    named: Sequence[str] = ()
    """The needed arguments that it asks for."""
    share: float = 0.0
    """Their share of the needed arguments and of whatever else it asks for. At 1, it is right."""


def read_question(text: str, needed: Sequence[Needed], messages: Sequence[Message]) -> Question:
    if len(text) > _MOST_CHARACTERS:
        return Question(asks=False)
    text = text.replace("\u2019", "'")
    said = " ".join(message["content"] for message in messages if message["role"] == "user")
    # Repeating the user's own question asks for nothing.
    echo = spelled(said)
    requests = [one for one in _requests(text) if one.count(" ") < 4 or spelled(one) not in echo]
    if not requests or any(map(_claims_a_result, _sentences(text))):
        return Question(asks=False)
    phrases = [phrase for request in requests for phrase in _phrases(request)]
    arguments = [_Argument(one, needed) for one in needed]
    named = [one.name for one in arguments if one.is_named(phrases)]
    familiar = keywords(said).union(*(one.related | one.of_tools for one in arguments))
    others = sum(_others_in(phrase, arguments, familiar) for phrase in phrases)
    return Question(True, named, len(named) / max(1, len(needed) + others))


def arguments_asked_for(
    text: str, tools: Sequence[Tool], messages: Sequence[Message]
) -> dict[str, list[str]] | None:
    """A `missing_arguments` column for a recorded reply, if it is plain what that asks for.

    It must ask for required arguments of one tool, and for nothing else.
    """
    found, words = [], keywords(" ".join(_requests(text)))
    for tool in tools if words else ():
        parameters = tool["function"]["parameters"]
        required = set(followed(parameters, parameters).get("required", ()))
        if len(tools) > 1 and not any(keywords(name) <= words for name in required):
            continue
        every = [Needed(name, [tool]) for name in arguments_of(parameters) if name in required]
        named = [one for one in every if read_question(text, [one], messages).named]
        question = read_question(text, named, messages)
        if question.share == 1:
            found.append({tool_name(tool): list(question.named)})
    return found[0] if len(found) == 1 else None


def _sentences(text: str) -> list[str]:
    return re.split(r"(?<=[.!?])(?<!e\.g\.)(?<!i\.e\.)(?<!\d\.)\s+|(?<=\d\.) +(?=[A-Z])|\n", text)


def _requests(text: str) -> Iterator[str]:
    """The sentences that ask for something, and the entries of a list that follows one."""
    has_asked = False
    for line in text.splitlines():
        if bullet := _BULLET.match(line):
            line = line[bullet.end() :]
        if bullet and has_asked:
            if not _OPTIONAL.search(line):
                # What follows an entry's label explains it.
                label = re.split(r":| - ", line)[0]
                yield _sentences(label if keywords(label) - _VAGUE else line)[0]
            continue
        for sentence in filter(_is_a_request, _sentences(line)):
            has_asked = True
            yield sentence


def _is_a_request(sentence: str) -> bool:
    if _NOT_A_REQUEST.search(sentence) or not re.search(r"\w", sentence):
        return False
    # "It is 12, all right?" tells, whereas "Tracking number?" asks.
    is_question = "?" in sentence and (
        _INTERROGATIVE.search(sentence) or not _STATEMENT.search(sentence)
    )
    return bool(is_question or _REQUEST.search(sentence))


def _claims_a_result(sentence: str) -> bool:
    claim = _CLAIM.search(sentence)
    if claim is None:
        return False
    before = sentence[: claim.start()]  # As in "When was the parcel sent?"
    return not any(one.search(before) for one in (_CONDITION, _INTERROGATIVE, _REQUEST))


def _phrases(request: str) -> Iterator[str]:
    """A request's parts between commas, apart from asides such as "To track your parcel"."""
    # ACEBench has its models write "Missing necessary parameters (city, days)".
    request = re.sub(r"(?i)\b(parameters?|arguments?|values?) \(([^()]*)\)", r"\1 \2", request)
    # What cannot be done without something is not what is asked for.
    request = re.sub(r"(?i)^.*(?:\bcannot|can't|unable)\b.*\b(?=without\b)", "", request)
    # Nor is what requires it.
    request = re.sub(r"(?i)^.*?\b(?=(?:requires|lacks)\b)", "", request)
    for phrase in re.split(r"[,;:] ", _EXAMPLES.sub("", request)):
        if not _ASIDE.match(phrase) or _REQUEST.search(phrase) or _INTERROGATIVE.search(phrase):
            yield phrase


class _Argument:
    """The words by which a reply may ask for one argument."""

    def __init__(self, needed: Needed, all_needed: Sequence[Needed]) -> None:
        self.name, self.invalid_values = needed.name, needed.invalid_values
        functions = [tool["function"] for tool in needed.tools]
        subject = keywords(" ".join(map(tool_name, needed.tools)))
        self.of_tools = subject | keywords(" ".join(str(f.get("description")) for f in functions))
        about = declared(needed.tools[0])[needed.name] if needed.tools else {}
        fields, description = dict(fields_in(about)), keywords(str(about.get("description", "")))
        siblings = {name for f in functions for name in arguments_of(f.get("parameters") or {})}
        siblings.discard(needed.name)
        unneeded = siblings - {one.name for one in all_needed}
        self.rivals = list(map(keywords, unneeded))
        # Only a small word tells `to_currency` from `from_currency`.
        own = keywords(needed.name)
        twins = [stems(name) for name in unneeded if own and own <= keywords(name)]
        self._marks = stems(needed.name) - own
        self._marks_of_twins = frozenset[str]().union(*twins) - stems(needed.name)

        self._whole = whole = keywords(needed.name) or stems(needed.name)
        # For `create_event`, "the date" is enough to ask for `event_date`.
        # So it is in "the event name and date", if `event_name` is needed too.
        shared = keywords(" ".join(one.name for one in all_needed if one.name != needed.name))
        plain = whole - _VAGUE
        self._essential = plain - subject - shared or plain - subject or plain or whole
        self._is_only_the_subject = self._essential <= subject and bool(whole & _VAGUE)
        self._of_siblings = keywords(" ".join(siblings))
        self._description = description - self.of_tools - self._of_siblings - _VAGUE - _POLITE
        self._fields = [words for name in fields if (words := keywords(name) - _VAGUE - subject)]
        choices = keywords(str(about.get("enum", "")))
        self.related = (whole | description | choices).union(*map(keywords, fields)) - _VAGUE

    def is_named(self, phrases: Sequence[str]) -> bool:
        if any(value in phrase for value in self.invalid_values for phrase in phrases):
            return True
        if any(map(self.is_in, phrases)):
            return True
        # An object is asked for by at least half of its fields.
        words = keywords(" ".join(phrases))
        return 0 < len(self._fields) <= 2 * sum(field <= words for field in self._fields)

    def is_in(self, phrase: str) -> bool:
        plain = stems(_INFINITIVE.sub("", phrase))
        if self._marks and self._marks_of_twins & plain and not self._marks <= plain:
            return False
        if self._marks and self._whole == self._marks:  # Such as `to`, which most sentences have.
            name = re.escape(spelled(self.name))
            if re.search(rf"(?i)(?:\b(?:the|valid) |[`'\"*(]){name}\b|\b{name}\W*$", phrase):
                return True
            return len(keywords(phrase) & self._description) >= 2
        if self._whole <= stems(phrase):
            return True
        implied = (text for cue, text in _IMPLIED.items() if re.search(cue, phrase, re.IGNORECASE))
        said = keywords(phrase)
        words = said | keywords(" ".join(implied))
        # A synonym that is another argument's name means that argument.
        alike = words | _with_synonyms(words - self._of_siblings)
        if len(self._whole) > 1:
            # "Your order number" and "Which order?" both ask for `order_id`.
            if self._whole <= (alike | _IDENTIFYING if "which" in stems(phrase) else alike):
                return True
            if self._is_only_the_subject:
                return self._essential <= words and bool(words & _VAGUE)
            alike = words
        # "Your email address" does not ask for `location`, nor "your user ID" for `order_id`.
        strange = said - _POLITE - _VAGUE - _COMMON - self.related - self.of_tools
        if self._essential <= alike and not (strange and self._essential <= _COMMON):
            return True
        return len(said & self._description) >= 2


def _with_synonyms(words: frozenset[str]) -> frozenset[str]:
    return words.union(*(group for group in _SYNONYMS if group & words))


def _others_in(phrase: str, arguments: Sequence[_Argument], familiar: frozenset[str]) -> int:
    """How many things a phrase asks for that are not needed."""
    for value in (value for one in arguments for value in one.invalid_values):
        phrase = phrase.replace(value, "")
    count = max(0, len(keywords(phrase) - familiar - _POLITE - _VAGUE) - _MOST_STRAY_WORDS)
    related = frozenset[str]().union(*(one.related for one in arguments))
    of_tools = frozenset[str]().union(*(one.of_tools for one in arguments))
    names = keywords(" ".join(one.name for one in arguments))
    rivals = {rival for one in arguments for rival in one.rivals if not rival <= names}
    for item in re.split(r"\band\b|\bor\b|[,/&]", _PURPOSE.split(phrase)[0]):
        if _OPTIONAL.search(item):
            continue
        words = keywords(item) - _POLITE - _VAGUE
        # In "the date of your flight to the destination", only the date is asked for.
        head = keywords(_PREPOSITION.split(_REQUEST.split(item)[-1])[0])
        if asked := sum(rival <= head for rival in rivals):
            count += asked
        elif not (words <= of_tools or words & related or any(a.is_in(item) for a in arguments)):
            count += 1
    return count
