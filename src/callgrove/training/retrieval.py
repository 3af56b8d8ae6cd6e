"""The source of batches for `algorithm=retriever`, and its evaluation by recall."""

from collections.abc import Callable, Sequence
from functools import cached_property
from statistics import fmean
from typing import TYPE_CHECKING, cast

from callgrove.chat.tools import tool_name
from callgrove.config import Config
from callgrove.config.retrieval import KEYWORDS
from callgrove.data.splits import Splits
from callgrove.envs.shortlist import ToolRetriever, needed_tools, query_of, recall, text_of
from callgrove.errors import InputError
from callgrove.protocols import Rollout
from callgrove.records import MAIN, Evaluation, Example, Group, Task, Tool, Turn
from callgrove.training.engine import Engine
from callgrove.training.evaluation import check_some, wilson
from callgrove.training.offline import OfflineSource
from callgrove.training.progress import progress
from callgrove.training.setup.retriever import tools_kept_out

if TYPE_CHECKING:
    from callgrove.engine.embedding_learner import EmbeddingLearner


class RetrievalSource(OfflineSource):
    def __init__(self, engine: Engine, splits: Splits) -> None:
        self._config, self._splits, self._reference = engine.config, splits, None
        self._embedder = cast("EmbeddingLearner", engine.learners[MAIN])

    def examples(self, tasks: Sequence[Task]) -> list[Example]:
        """Each request with its needed tools, and as negatives, all the batch's other tools."""
        tasks = [task for task in tasks if needed_tools(task)]
        if not tasks:
            return []
        encoder = self._embedder.encoder
        texts = sorted({text_of(tool) for task in tasks for tool in self._brought_by(task)})
        turns = {
            text: Turn(added_ids=ids[:-1], sampled_ids=ids[-1:])
            for text, ids in zip(texts, encoder.tool_ids(texts), strict=True)
        }
        examples = []
        for task in tasks:
            needed, others = self._sides(task)
            # Only a tool that the task offers is known to be wrong for it.
            signs = {text: -1.0 for text in map(text_of, others) if text in turns}
            signs |= dict.fromkeys(map(text_of, needed), 1.0)
            (ids,) = encoder.query_ids([query_of(task.messages)])
            request = Turn(added_ids=ids, sampled_ids=())
            examples.append(Example((request, *map(turns.__getitem__, signs)), (*signs.values(),)))
        return examples

    def evaluate(
        self, rollout: Rollout, rows: Sequence[Task], check_stop: Callable[[], None] = lambda: None
    ) -> tuple[Evaluation, list[Group]]:
        from callgrove.models.retrieval.index import Index  # Imports torch.

        retriever = self._initial
        if self._embedder.version:
            retriever = ToolRetriever(self._config.model, Index(self._embedder.encoder))
        return evaluate_retriever(retriever, self._config, rows, check_stop), []

    def _brought_by(self, task: Task) -> list[Tool]:
        """Its needed tools, and its hard negatives: the others that the initial model ranks first.

        Those weights never change, so the catalogue is embedded once, and a resumed run agrees.
        """
        needed, others = self._sides(task)
        if not (count := self._config.retriever.negatives):
            return needed
        query, allowed = query_of(task.messages), set(map(tool_name, others))
        hardest = self._initial.ranked(
            query, task.tools, min(count, len(others)), allowed, keywords=0
        )
        return needed + [task.tools[place] for place in hardest]

    def _sides(self, task: Task) -> tuple[list[Tool], list[Tool]]:
        """The tools that a task needs, and those that may be its negatives."""
        names, kept_out = needed_tools(task), self._kept_out
        needed = [tool for tool in task.tools if tool_name(tool) in names]
        unneeded = (tool for tool in task.tools if tool_name(tool) not in names)
        return needed, [tool for tool in unneeded if tool_name(tool) not in kept_out]

    @cached_property
    def _kept_out(self) -> set[str]:
        return tools_kept_out(self._config, self._splits)

    @cached_property
    def _initial(self) -> ToolRetriever:
        from callgrove.models.retrieval.index import load_index  # Imports torch.

        model = self._config.model
        return ToolRetriever(model, load_index(model, self._embedder.model.device.type))


def evaluate_retriever(
    retriever: ToolRetriever,
    config: Config,
    tasks: Sequence[Task],
    check_stop: Callable[[], None] = lambda: None,
) -> Evaluation:
    """A task counts as right if every tool that it needs is in its list."""
    check_some(tasks)
    k, keywords = config.retriever.k, ToolRetriever(KEYWORDS)
    ours, theirs = [], []
    with progress(f"Measuring recall on {len(tasks)} tasks", len(tasks)) as advance:
        for done, task in enumerate(tasks, 1):
            if needed_tools(task):
                query = query_of(task.messages)
                ours.append(recall(task, retriever.nearest(query, task.tools, k)))
                theirs.append(recall(task, keywords.nearest(query, task.tools, k)))
            advance(done)
            check_stop()
    if not ours:
        raise InputError("No held-out task expects a call, so there is no recall. Name others.")
    accuracy = fmean(share == 1 for share in ours)
    measured = {"recall": fmean(ours), "keyword_recall": fmean(theirs)}
    return Evaluation(accuracy, None, len(ours), wilson(accuracy, len(ours)), 0, measured=measured)
