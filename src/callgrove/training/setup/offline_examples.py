"""How an offline algorithm makes a training example of a dataset's row."""

from collections.abc import Callable

from callgrove.config import Config
from callgrove.data.examples import ExampleMaker
from callgrove.data.reading import Purpose
from callgrove.errors import InputError
from callgrove.protocols import Parser
from callgrove.records import Example, Task


class OfflineExamples:
    def __init__(self, config: Config, parser: Parser) -> None:
        if config.trains_retriever:
            raise InputError("algorithm=retriever learns no replies. Remove it for this command.")
        from callgrove.models import chats, metadata  # Imports torch.

        template, context = chats.load_chat(config, parser)
        pad_id = metadata.load_architecture(config.model).get_text_config().pad_token_id
        limit = min(filter(None, (config.data.max_tokens, context)), default=None)
        self.maker = maker = ExampleMaker(template, limit, config.data.truncate, pad_id)
        kinds = {"sft": maker.demonstration, "dpo": maker.pair, "reward_model": maker.scored_pair}
        self.of: Callable[[Task], Example] = kinds[config.algorithm]
        self.purpose = Purpose(recordings=not config.on_pairs, check=self.of, parser=parser)
