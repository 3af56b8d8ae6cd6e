"""Check a run's retriever, and the tasks that `algorithm=retriever` is to learn from."""

from callgrove.chat.tools import tool_name
from callgrove.config import Config
from callgrove.data.catalogue import Catalogue
from callgrove.data.splits import Splits
from callgrove.envs.shortlist import needed_tools
from callgrove.errors import InputError
from callgrove.training.setup.fingerprints import own_retriever


def check_retriever(config: Config, splits: Splits) -> None:
    if config.trains_retriever:
        _check_tasks(config, splits)
    if model := config.model if config.trains_retriever else own_retriever(config):
        from callgrove.models.retrieval.layout import Layout  # Imports torch.

        Layout.of(model)


def tools_kept_out(config: Config, splits: Splits) -> set[str]:
    """The tools that training never reads, not even as negatives.

    These are the ones that only held-out tasks need. Of a catalogue, they are all that no training
    task needs: if the rest were pushed away, the held-out ones would stand out.
    """
    trained = {name for task in splits.train for name in needed_tools(task)}
    catalogue = Catalogue(config.data.tools, config.data.encoding)
    return set(catalogue.by_name).union(*map(needed_tools, splits.held_out)) - trained


def _check_tasks(config: Config, splits: Splits) -> None:
    for side, tasks in (("training", splits.train), ("held-out", splits.held_out)):
        for task in tasks:
            if needed_tools(task) and not task.tools:
                raise InputError(
                    f"The {side} task {task.id!r} expects a call, and has no tools to choose "
                    "from. Give the row `tools`, or set data.tools=FILE."
                )
    sizes = [len(task.tools) for task in splits.held_out if needed_tools(task)]
    if sizes and max(sizes) <= config.retriever.k:
        raise InputError(
            f"No held-out task has more than retriever.k={config.retriever.k} tools, so any "
            "retriever would find them all. Lower it, or give a catalogue with data.tools=FILE."
        )
    kept_out = tools_kept_out(config, splits)
    calling = filter(needed_tools, splits.train)
    if not any(set(map(tool_name, t.tools)) - needed_tools(t) - kept_out for t in calling):
        raise InputError(
            "algorithm=retriever needs tasks that expect a call and also offer another tool, which "
            "in a catalogue is one that another training task calls. These have none. Add such "
            "tasks, or give rows without `tools` a catalogue with data.tools=FILE."
        )
