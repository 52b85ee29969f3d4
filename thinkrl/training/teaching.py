"""From the `teacher` section to what an algorithm is given. Its weights load last."""

from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

from thinkrl.algorithms.teachers.config import TeacherConfig
from thinkrl.algorithms.teachers.teacher import TeacherServer
from thinkrl.engine.ranks import Ranks
from thinkrl.integration.vllm.scoring import PromptScorer
from thinkrl.models.compatibility import check_pairing, open_paired
from thinkrl.models.loading.source import ModelSource
from thinkrl.models.policies.base import Policy
from thinkrl.peft.adapters import load_for_inference, usable_length
from thinkrl.training.compatibility import asked_of_teacher
from thinkrl.training.job import Job
from thinkrl.training.schema import Config
from thinkrl.utils.errors import InputError
from thinkrl.utils.logging import logger


@dataclass(frozen=True)
class TeacherSource:
    """A teacher that has been checked against its student.

    Attributes:
        config: Its section.
        model: The model to load, the server to ask, or None for the student itself.
        max_length: The most tokens that it takes in a sequence, if it has a limit of its own.
    """

    config: TeacherConfig
    model: ModelSource | TeacherServer | None = None
    max_length: int | None = None

    def check_length(self, longest: int) -> None:
        """Refuse a teacher that could not score the run's longest sequence."""
        if self.max_length is not None and longest > self.max_length:
            raise InputError(
                f"The teacher takes {self.max_length:,} tokens, and a sequence may have "
                f"{longest:,}. Lower rollout.max_new_tokens, or give the teacher a longer context."
            )

    def load(self, student: Policy) -> dict[str, Any]:
        """Return the arguments of `Algorithm` that describe the teacher."""
        if (source := self.model) is None:
            return {"teacher_model": student, "teacher_update_rate": self.config.update_rate}
        if not isinstance(source, ModelSource):
            return {"teacher_model": source}
        logger.info(f"Loading the teacher, {source.settings.name}.")
        teacher = source.family.make_policy(
            load_for_inference(source).requires_grad_(False),
            source,
            fast_path=source.settings.fast_path,
            compute_dtype=source.compute_dtype,
            compile=source.settings.compile,
        )
        return {"teacher_model": teacher}


def open_teacher(
    config: Config, student: ModelSource, job: Job, cleanup: ExitStack
) -> TeacherSource | None:
    """Check the teacher, if there is one. `cleanup` gets what must be closed."""
    if (section := config.teacher) is None:
        return None
    if section.server is not None:
        server = PromptScorer(section.server, section.name, student.tokenizer)
        cleanup.enter_context(closing(server))
        limit = job.ranks.on_main(server.check_tokenizer, "connecting to the teacher")
        return TeacherSource(section, server, limit)
    if section.is_student:
        return TeacherSource(section)
    asked = asked_of_teacher(config, job.strategy)
    model = open_paired(section.model_beside(student.settings), asked, "teacher.name")
    check_pairing(model, asked)
    _check_model(model, student, job.ranks)
    job.check_division(config, model)
    return TeacherSource(section, model, usable_length(model))


def _check_model(teacher: ModelSource, student: ModelSource, ranks: Ranks) -> None:
    name, theirs = teacher.settings.name, teacher.tokenizer.get_vocab()
    if teacher.head_kind != "language":
        raise InputError(f"teacher.name: '{name}' is a classifier. Name a language model.")
    if others := student.tokenizer.get_vocab().items() - theirs.items():
        token, number = min(others, key=lambda entry: entry[1])
        found = f"is {theirs[token]}" if token in theirs else "is missing"
        raise InputError(
            f"teacher.name: '{name}' has another tokenizer than {student.settings.name}. The "
            f"student's token {number}, {token!r}, {found} there, and {len(others) - 1:,} more "
            "differ. Name a teacher of the student's family, or write its completions with "
            "thinkrl generate and train on those with sft."
        )
    if ranks.count > 1 and teacher.device != student.device:
        raise InputError("teacher.device: each process keeps its teacher on its own. Remove it.")
