"""Tasks for a model whose tokenizer is not at hand."""

from collections.abc import Sequence

from thinkrl.data.chat.messages import as_sent
from thinkrl.data.config import DataConfig
from thinkrl.data.context import OPTIONS, TOOLS
from thinkrl.data.records import Message, Row, Task
from thinkrl.data.rendering import Renderer
from thinkrl.utils.errors import InputError


class MessageRenderer(Renderer[Task]):
    """Renders a row's prompt as messages, and leaves the task without tokens."""

    def __init__(self, config: DataConfig) -> None:
        super().__init__(None, config.model_copy(update={"chat": True}))

    def render(self, row: Row) -> Task:
        prompt = self.find_prompt(row.columns)
        row = row._replace(columns={**row.columns, "prompt": prompt})
        return Task(row, tuple(self.as_messages(prompt, row.columns)), ())


class ServerRenderer(MessageRenderer):
    """Renders tasks for a chat server, which is sent only their messages."""

    def render(self, row: Row) -> Task:
        for name in (name for name in (TOOLS, OPTIONS) if row.columns.get(name)):
            raise InputError(
                f"its '{name}' cannot be sent to a chat server. Evaluate a local model, or set "
                f"data.columns.{name}=null, and give one value for all rows in server.extra_body."
            )
        return super().render(row)


def for_a_server(messages: Sequence[Message]) -> list[Message]:
    """Return messages in the normal form as OpenAI's API takes them."""
    return list(as_sent(messages, json_arguments=True))
