"""What a family supports, and what it refuses."""

from typing import ClassVar

import pytest

from thinkrl import InputError
from thinkrl.models import Family, ModelConfig, ModelSource
from thinkrl.models.compatibility import check_pairing
from thinkrl.registry import FAMILY_REGISTRY

BUILT_IN = [Family, *(FAMILY_REGISTRY[name] for name in ("diffusion", "looped", "vision"))]


@pytest.fixture(scope="module")
def source():
    settings = ModelConfig(name="builtin:characters", from_scratch={"model_type": "llama"})
    return ModelSource.open(settings)


@pytest.mark.parametrize("family", BUILT_IN)
def test_a_family_refuses_a_new_feature_and_has_a_reason_for_each_known_one(family, source):
    known = set().union(*(other.supports for other in BUILT_IN))
    assert "does not list 'speculation'" in family().why_not("speculation", source)
    assert known - family.supports == family.refuses.keys() - {"deepspeed"}


def test_a_run_that_asks_for_an_unlisted_feature_is_told_the_setting(source):
    check_pairing(source, {"speculation": None, "vllm": "rollout.sampler=vllm"})
    with pytest.raises(InputError, match=r"rollout\.speculate does not work with .* causal model"):
        check_pairing(source, {"speculation": "rollout.speculate"})


def test_a_plug_in_adds_a_feature_and_takes_one_away(source):
    class Own(Family):
        supports = Family.supports | {"speculation"}
        refuses: ClassVar = {**Family.refuses, "vllm": "vLLM has no such model."}

    reasons = [Own().why_not(feature, source) for feature in ("speculation", "critic", "vllm")]
    assert reasons == [None, None, "vLLM has no such model."]
