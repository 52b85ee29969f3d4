"""The base of the config sections that may name a user's own code."""

from pydantic import Field, PositiveFloat

from thinkrl.config.components import ComponentConfig
from thinkrl.utils.deadlines import DEFAULT_DEADLINE


class UserCodeConfig(ComponentConfig):
    """A component whose calls have a deadline."""

    # The default is not stored, as entries are compared whole with stored ones that lack the key.
    deadline: PositiveFloat = Field(
        default=DEFAULT_DEADLINE, exclude_if=lambda seconds: seconds == DEFAULT_DEADLINE
    )
    """The most seconds that one call of your own code may take. After that, the call has failed."""

    def deadline_of(self, component: object) -> float | None:
        """Return None for a built-in, which limits its own waits, unless a deadline was set.

        :meta private:
        """
        is_built_in = type(component).__module__.startswith("thinkrl.")
        return None if is_built_in and self.deadline == DEFAULT_DEADLINE else self.deadline
