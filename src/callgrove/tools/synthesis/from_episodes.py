"""A run's best episodes as conversations to imitate, and its best and worst as pairs."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from callgrove.chat.messages import assistant_message
from callgrove.data.layouts.call_text import with_calls_read
from callgrove.errors import InputError
from callgrove.records import MAIN, Episode, Message, Turn
from callgrove.runs.episodes import restored
from callgrove.runs.folder import RunFolder

Row = dict[str, Any]
_BROKEN = "the good episodes are malformed, or cut off by sampling.max_tokens"


@dataclass
class BestEpisodes:
    """Selects from training episodes only, since held-out tasks must not become training data."""

    run: RunFolder
    min_reward: float | None
    """With None, an episode must be `correct`, or where the reward does not say, above 0."""
    left_out: Counter[str] = field(default_factory=Counter)

    def demonstrations(self) -> list[Row]:
        best: dict[str, tuple[float, list[Row]]] = {}
        for task, episodes in self._groups():
            episode = self._best_of(episodes)
            if episode and (task not in best or _value(episode) >= best[task][0]):
                rows = [self._conversation(leaf) for leaf in _leaves(episode)]
                best[task] = _value(episode), rows
        return [
            {"id": f"{task}/{n}" if n else task, **row, "reward": reward, **self._made_by()}
            for task, (reward, rows) in best.items()
            for n, row in enumerate(rows)
        ]

    def pairs(self) -> list[Row]:
        widest: dict[str, Row] = {}
        for task, episodes in self._groups():
            if not (best := self._best_of(episodes)):
                continue
            worse = sorted((e for e in episodes if _value(e) < _value(best) - 1e-9), key=_value)
            found = next(((row, e) for e in worse if (row := self._pair(best, e))), None)
            if found is None:
                self.left_out["no worse reply to the same prompt can be written down"] += 1
            elif (gap := _value(best) - _value(found[1])) >= widest.get(task, {}).get("gap", 0):
                widest[task] = {"id": task, **found[0], "gap": gap, **self._made_by()}
        return list(widest.values())

    def _groups(self) -> Iterator[tuple[str, list[Episode]]]:
        for step in self.run.steps_with_episodes():
            groups: dict[tuple[str, str], list[Episode]] = defaultdict(list)
            for line in self.run.episodes("step", step):
                episode = restored(line)
                # A guide only repeats the data that the run had.
                if episode.reward and not episode.is_guide and _leaves(episode):
                    groups[line["task"], episode.id.rpartition("/")[0]].append(episode)
            yield from ((task, episodes) for (task, _), episodes in groups.items())

    def _best_of(self, episodes: Sequence[Episode]) -> Episode | None:
        good = [episode for episode in episodes if self._is_good(episode)]
        if not (fit := [episode for episode in good if all(map(_is_complete, episode.turns))]):
            self.left_out[_BROKEN if good else "no episode is good enough (--min-reward)"] += 1
        return max(fit, key=lambda episode: (_value(episode), -episode.tokens), default=None)

    def _is_good(self, episode: Episode) -> bool:
        reward = episode.reward
        assert reward
        if self.min_reward is not None:
            return reward.value >= self.min_reward
        return reward.value > 0 if reward.correct is None else reward.correct

    def _conversation(self, leaf: Turn) -> Row:
        """Replies that were only shown to the model, such as examples, have a weight of 0."""
        messages = [self._with_image_paths(message) for message in leaf.messages]
        messages = [{**m, "weight": 0} if m["role"] == "assistant" else m for m in messages]
        turn: Turn | None = leaf
        while turn:
            reply, at = turn.reply, len(turn.messages)
            message = assistant_message(reply.content, reply.tool_calls, reply.reasoning)
            messages[at : at + 1] = [message]
            turn = turn.parent
        return {"messages": messages, "tools": leaf.tools}

    def _pair(self, best: Episode, worst: Episode) -> Row | None:
        leaves = [*_leaves(best), *_leaves(worst)]
        if len(leaves) != 2 or leaves[0].tools != leaves[1].tools:
            return None
        if any(turn.finish_reason == "length" for turn in worst.turns):
            return None  # Written down, it would gain a stop token that the model never sampled.
        chosen, rejected = (self._conversation(leaf)["messages"] for leaf in leaves)
        start = len(_root(leaves[0]).messages)
        try:
            read = [[_as_read(m, leaves[0]) for m in side[start:]] for side in (chosen, rejected)]
        except InputError:
            return None
        if chosen[:start] != rejected[:start] or read[0] == read[1] or not any(read[1][-1]):
            return None
        sides = {"chosen": chosen[start:], "rejected": rejected[start:]}
        return {"prompt": chosen[:start], **sides, "tools": leaves[0].tools}

    def _with_image_paths(self, message: Message) -> Message:
        files = [str(self.run.image(name).absolute()) for name in message.get("images", ())]
        return {**message, "images": files} if files else message

    def _made_by(self) -> Mapping[str, str]:
        return {"made_by": f"model:{self.run.path.resolve().name}"}


def _value(episode: Episode) -> float:
    return episode.reward.value if episode.reward else 0.0


def _is_complete(turn: Turn) -> bool:
    output = turn.reply.content or turn.reply.tool_calls
    return bool(output) and turn.finish_reason == "stop" and not turn.reply.parse_error


def _leaves(episode: Episode) -> list[Turn]:
    """The last turn of each of the policy's conversations. Trimmed history makes several."""
    continued = {turn.parent.index for turn in episode.turns if turn.parent}
    return [t for t in episode.turns if t.policy == MAIN and t.index not in continued]


def _root(turn: Turn) -> Turn:
    return _root(turn.parent) if turn.parent else turn


def _as_read(message: Message, turn: Turn) -> tuple[str, list[Any]]:
    """A message's text and calls, as they will be read back from the file."""
    read = with_calls_read(message, turn.tools)
    return read["content"], [call["function"] for call in read.get("tool_calls", ())]
