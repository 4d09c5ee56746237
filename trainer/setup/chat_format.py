"""Build the chat format of a run's episodes."""

from collections.abc import Collection

from trainer.config.schema import Config
from trainer.data.rendering import Renderer
from trainer.episodes.chat_format import ChatFormat


def build_chat_format(config: Config, renderer: Renderer, end_ids: Collection[int]) -> ChatFormat:
    return ChatFormat(renderer, end_ids)
