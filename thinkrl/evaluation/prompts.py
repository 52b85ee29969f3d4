"""Tasks for a model whose tokenizer is not at hand."""

from thinkrl.data.config import DataConfig
from thinkrl.data.records import Row, Task
from thinkrl.data.rendering import Renderer


class MessageRenderer(Renderer[Task]):
    """Renders a row's prompt as messages, and leaves the task without tokens.

    Args:
        config: The `data` section.
    """

    def __init__(self, config: DataConfig) -> None:
        super().__init__(None, config.model_copy(update={"chat": True}))

    def render(self, row: Row) -> Task:
        """See `Renderer.render`."""
        prompt = self.find_prompt(row.columns)
        row = Row({**row.columns, "prompt": prompt}, row.place)
        return Task(row, tuple(self.as_messages(prompt)), ())
