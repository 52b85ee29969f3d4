"""The `teacher` section of a config."""

from typing import Any, Self

from pydantic import field_validator, model_validator

from thinkrl.config.settings import ModelName, Share
from thinkrl.integration.http.config import HttpConfig
from thinkrl.models.config import ModelConfig

SUCCESS_PLACE = "successful_completion"
_OWN_KEYS = {"server", "hint", "correct_above", "update_rate"}


class TeacherConfig(ModelConfig):
    """The model to distil from. It takes the keys of `model`, and these."""

    name: ModelName | None = None  # type: ignore[assignment]
    """A hub id or a folder, with the student's tokenizer; or a server's name for its model. Without
    a name or a server, the teacher is the student as it starts."""
    server: HttpConfig | None = None
    """A vLLM server, by its `url`. It gives the log-probs of the sampled tokens only."""
    hint: str | None = None
    """Added to the teacher's prompt, with each `{column}` filled in. `{successful_completion}` is
    another completion of the same group, if one is correct."""
    correct_above: float = 0.5
    """A completion is correct if its reward is above this, and it was not cut off."""
    update_rate: Share = 0.0
    """If the teacher is the student, how far its weights move to the student's after each update.
    0 keeps those of the start, and 1 the current ones."""

    @property
    def is_student(self) -> bool:
        """Whether this is self-distillation."""
        return self.name is None and self.server is None

    @property
    def shows_success(self) -> bool:
        """Whether the hint has a place for a successful completion."""
        return f"{{{SUCCESS_PLACE}}}" in (self.hint or "")

    def model_beside(self, student: ModelConfig) -> ModelConfig:
        """Return the settings to load with. The device and precision default to the student's."""
        own = self.model_dump(exclude=_OWN_KEYS, exclude_defaults=True)
        return ModelConfig.parse(student.model_dump(include={"device", "dtype"}) | own, "teacher")

    @field_validator("server", mode="before")
    @classmethod
    def _from_url(cls, value: Any) -> Any:
        return {"url": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if "://" in (self.name or ""):
            raise ValueError("'name' is a hub id or a folder. Put an address in teacher.server.")
        if self.is_student and self.hint is None:
            raise ValueError(
                "it needs a name or a server. For the student to be its own teacher, give a hint."
            )
        loading = [key for key in ModelConfig.model_fields if key != "name"]
        if self.is_student or self.server is not None:
            self.reject_unused("unless a model is loaded by its name", *loading)
        self.reject_unused("on a teacher", "from_scratch", "device_map", "chat_template", "vision")
        if not self.is_student:
            self.reject_unused("unless the teacher is the student", "update_rate")
        if not self.shows_success:
            self.reject_unused(f"unless the hint has {{{SUCCESS_PLACE}}}", "correct_above")
        return self
