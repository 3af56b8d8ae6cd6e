"""Load a model's chat template, without its weights."""

from callgrove.chat.customising import customise
from callgrove.chat.parsing import auto
from callgrove.chat.template import ChatTemplate
from callgrove.config import Config
from callgrove.errors import InputError
from callgrove.models.media.families import preprocessor_of
from callgrove.models.metadata import load_architecture, load_end_ids, load_tokenizer
from callgrove.models.revisions import optional_file
from callgrove.protocols import Parser
from callgrove.records import MAIN


def load_chat(config: Config, parser: Parser = auto) -> tuple[ChatTemplate, int | None]:
    """A model's chat template and context length, without its weights."""
    architecture = load_architecture(config.model)
    tokenizer = load_tokenizer(config.model)
    if not (tokenizer.chat_template or config.chat.template) and optional_file(
        config.model, "modules.json"
    ):
        raise InputError(
            f"{config.model} is a retriever, and cannot write text. Shortlist with it as "
            "retriever.model, or train and evaluate it with algorithm=retriever."
        )
    customise(tokenizer, config.chat)
    preprocessor = preprocessor_of(config.model, architecture, config.vision)
    images = preprocessor.format_for(tokenizer) if preprocessor else None
    template = ChatTemplate(tokenizer, load_end_ids(config.model), parser, images, config.date)
    return template, getattr(architecture.get_text_config(), "max_position_embeddings", None)


def load_chats(config: Config, parser: Parser) -> dict[str, tuple[ChatTemplate, int | None]]:
    return {name: load_chat(config.of_policy(name), parser) for name in (MAIN, *config.policies)}
