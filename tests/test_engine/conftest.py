from functools import cache

import pytest

from tests import tiny
from tests.test_engine.cases import make_run, train_alone


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    """Rows of very different lengths, and an odd width, so that nothing divides evenly."""
    folder = tmp_path_factory.mktemp("inputs")
    tiny.save_model(folder / "model", initializer_range=0.1, vocab_size=tiny.VOCAB_SIZE + 1)
    prompts = [f"{'so ' * (i * 5 % 7) * (i > 1)}{i // 4}+{i % 4}=" for i in range(24)]
    rows = {
        "prompts": [{"prompt": p} for p in prompts],
        "demonstrations": [{"prompt": p, "completion": p[:-1]} for p in prompts],
        "pairs": [{"prompt": p, "chosen": p[-2], "rejected": p} for p in prompts],
        "labelled": [{"prompt": p, "completion": p[:-1], "label": len(p) < 9} for p in prompts],
        "steps": [
            {"prompt": f"{i // 2}=", "steps": [p, "so 1"], "first_error": i % 3 - 1}
            for i, p in enumerate(prompts)
        ],
    }
    for kind, content in rows.items():
        tiny.write_jsonl(folder / f"{kind}.jsonl", content)
    return folder


@pytest.fixture(scope="session")
def alone(inputs, tmp_path_factory):
    """Gives the folder of a case's run in one process."""

    @cache
    def folder_of(case):
        folder = tmp_path_factory.mktemp(case)
        train_alone(make_run(inputs, case, folder))
        return folder

    return folder_of
