"""Which tools are near to others, by the words of their names and descriptions."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import chain, filterfalse, islice, zip_longest

from callgrove.chat.schemas import arguments_of
from callgrove.chat.tools import parameters_of, tool_name
from callgrove.data.words import keywords
from callgrove.records import Tool

MOST_TOOLS = 64
"""A derived task that changes the tools of a larger catalogue keeps this many of the nearest."""
_POOL_SIZE, _BORROWED = 20_000, 4
_CLOSE = 0.7
"""A tool whose words fit a request this nearly as well as the needed one's often serves it."""
_READING = keywords("get fetch retrieve find search lookup look query check show list view read")
_FILLER = keywords("info information detail data api tool function given specific specified based")


def description_of(tool: Tool) -> str:
    return str(tool["function"].get("description") or "").strip()


def does_the_same(tool: Tool, other: Tool) -> bool:
    """`fetch_current_weather` may stand in for `getWeather`, but `set_weather` may not."""
    name, other_name = _meaning(tool_name(tool)), _meaning(tool_name(other))
    if name <= other_name or other_name <= name:
        return True
    words, other_words = _meaning(description_of(tool)), _meaning(description_of(other))
    return 2 * len(words & other_words) > len(words | other_words)


def nearest(tools: Sequence[Tool], names: Sequence[str]) -> Sequence[Tool]:
    """The named tools and those that share most words with each, in their own order."""
    if len(tools) <= MOST_TOOLS:
        return tools
    if _Index.last is None or _Index.last.tools is not tools:
        _Index.last = _Index(tools)
    return _Index.last.nearest(names)


class _Index:
    last: "_Index | None" = None
    """Tasks share a catalogue, so it is indexed once."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self.tools = tools
        self._places = {tool_name(tool): at for at, tool in enumerate(tools)}
        self._having: dict[str, list[int]] = defaultdict(list)
        for at, tool in enumerate(tools):
            for word in _words(tool):
                self._having[word].append(at)

    def nearest(self, names: Sequence[str]) -> tuple[Tool, ...]:
        needed = [self._places[name] for name in names if name in self._places]
        in_turn = chain.from_iterable(zip_longest(*map(self._ranked, needed)))
        places = chain(needed, (at for at in in_turn if at is not None), range(MOST_TOOLS))
        kept = islice(dict.fromkeys(places), max(MOST_TOOLS, len(needed)))
        return tuple(self.tools[at] for at in sorted(kept))

    def _ranked(self, place: int) -> list[int]:
        shared = Counter(
            chain.from_iterable(map(self._having.__getitem__, _words(self.tools[place])))
        )
        return [at for at, _ in shared.most_common(MOST_TOOLS)]


class ToolPool:
    """The tools of some tasks, from which another borrows those that look as if they might help."""

    def __init__(self) -> None:
        self._tools: dict[str, Tool] = {}
        self._having: dict[str, list[str]] = defaultdict(list)
        self._last: Sequence[Tool] = ()

    def add(self, tools: Sequence[Tool]) -> None:
        for tool in () if tools is self._last else tools:  # Tasks may share a whole catalogue.
            if (name := tool_name(tool)) not in self._tools and len(self._tools) < _POOL_SIZE:
                self._tools[name] = tool
                for word in _words(tool):
                    self._having[word].append(name)
        self._last = tools

    def near(self, request: str, unlike: Tool | None = None) -> tuple[Tool, ...]:
        """Those that share the rarest words with the request, and cannot stand in for `unlike`."""
        scores = dict.fromkeys(islice(self._tools, MOST_TOOLS), 0.0)
        query = f"{request} {description_of(unlike)}" if unlike else request
        for word, rarity in self._rarities(query).items():
            for name in self._having[word]:
                scores[name] = scores.get(name, 0) + rarity
        ranked = map(self._tools.__getitem__, sorted(scores, key=lambda name: -scores[name]))
        asked = self._rarities(request)

        def fit(tool: Tool) -> float:
            return sum(asked.get(word, 0) for word in _words(tool))

        def may_serve(tool: Tool) -> bool:
            return bool(unlike and (_is_synonym(tool, unlike) or fit(tool) > _CLOSE * fit(unlike)))

        return tuple(islice(filterfalse(may_serve, ranked), _BORROWED))

    def _rarities(self, text: str) -> dict[str, float]:
        # Ids and masked names fall apart into single letters and numbers, which match by chance.
        words = sorted(word for word in keywords(text) if len(word) > 2 and word.isalpha())
        known = (word for word in words if word in self._having)
        return {word: math.log1p(len(self._tools) / len(self._having[word])) for word in known}


def _is_synonym(tool: Tool, needed: Tool) -> bool:
    """A search by words finds synonyms, such as `playSong(artist)` for `play_music(artist)`."""
    name, other = (_meaning(tool_name(one)) - {"get"} for one in (tool, needed))
    is_named_alike = 2 * len(name & other) >= min(len(name), len(other))
    shares_input = bool(_argument_words(tool) & _argument_words(needed))
    return does_the_same(tool, needed) or (is_named_alike and shares_input)


def _argument_words(tool: Tool) -> frozenset[str]:
    return keywords(" ".join(arguments_of(parameters_of([tool], tool_name(tool)))))


def _words(tool: Tool) -> list[str]:
    """They are sorted, since their order breaks ties and a set's differs between processes."""
    return sorted(keywords(f"{tool_name(tool)} {description_of(tool)}") - _READING - _FILLER)


def _meaning(text: str) -> frozenset[str]:
    return frozenset("get" if word in _READING else word for word in keywords(text) - _FILLER)
