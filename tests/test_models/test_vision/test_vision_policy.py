"""Scoring and sampling with images, against transformers on one row at a time."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests import tiny
from tests.devices import on_each_device
from tests.test_models.test_vision.models import answer_logprobs, picture, prompt_inputs
from thinkrl.data import Batch
from thinkrl.data.config import DataConfig
from thinkrl.data.images import Image
from thinkrl.data.prompts import PromptRenderer
from thinkrl.data.records import Row, Trace
from thinkrl.models.vision.policy import VisionPolicy
from thinkrl.models.vision.tower import FeatureCache
from thinkrl.peft.adapters import load_for_training
from thinkrl.peft.config import PeftConfig
from thinkrl.registry import ALGORITHM_REGISTRY
from thinkrl.sampling import Request, SamplingParams
from thinkrl.sampling.vision import VisionSampler
from thinkrl.utils.errors import InputError

A, B, WIDE = picture(0), picture(1), picture(2, (40, 16))
# Rows with 0, 1 and 2 images. Some have the same tokens, and differ only in their pixels.
ROWS = [
    ("what?", [A], [10, 11, 12]),
    ("1+1=", [], [13, 14]),
    ("what?", [B], [10, 11, 12]),
    ("both", [A, WIDE], [15]),
    ("what?", [A], [10, 16, 17, 18]),
    ("both", [WIDE, A], [15, 20]),
]
PATHS = [("idefics3", True), ("llava", True), ("idefics3", False), ("gemma3", True)]


def make_policy(source, **options):
    return source.family.make_policy(load_for_training(source, "language"), source, **options)


def task_of(source, text, pictures):
    render = PromptRenderer(source.tokenizer, DataConfig(), None, 1, processor=source.processor)
    return render(Row({"prompt": text, "images": pictures}, "here"))


def batch_of(source, rows, **columns):
    traces = []
    for text, pictures, answer in rows:
        task = task_of(source, text, pictures)
        mask = (False,) * len(task.prompt_ids) + (True,) * len(answer)
        traces.append(Trace((*task.prompt_ids, *answer), mask, images=task.images))
    return Batch.from_traces(traces, **columns)


def count_encodings(policy):
    calls = []
    tower = policy.transformer.get_encoder(modality="image")
    tower.register_forward_hook(lambda *_: calls.append(1))
    return calls


@pytest.mark.parametrize(("kind", "fast_path"), PATHS)
def test_logprobs_and_gradients_are_those_of_each_row_alone(source, saved, kind, fast_path):
    opened = source(kind, "trained")
    policy, batch = make_policy(opened, fast_path=fast_path), batch_of(opened, ROWS)
    assert (policy.obstacle is None) == (fast_path and kind != "gemma3")
    processor = AutoProcessor.from_pretrained(saved(kind))
    alone = [answer_logprobs(policy.model, processor, *row) for row in ROWS]
    assert (alone[0] - alone[2]).abs().max() > 1e-3

    logprobs = policy.score(batch).logprobs[batch["loss_mask"]]
    torch.testing.assert_close(logprobs, torch.cat(alone), atol=1e-4, rtol=0)
    weights = torch.linspace(-1, 2, len(logprobs))
    for part in (policy.model.get_encoder(modality="image"), policy.model):
        ours = policy.score(batch).logprobs[batch["loss_mask"]] @ weights
        theirs = torch.cat([answer_logprobs(policy.model, processor, *row) for row in ROWS])
        tiny.assert_same_direction(
            tiny.gradient_of(ours, part), tiny.gradient_of(theirs @ weights, part)
        )

    for rows in ([5], [1], [3, 1, 0], [2, 4, 5]):
        part = batch.as_prepared().with_columns().select(rows).to(policy.device)
        logprobs = policy.score(part).logprobs[part["loss_mask"]]
        torch.testing.assert_close(logprobs, torch.cat([alone[r] for r in rows]), atol=1e-4, rtol=0)


def test_the_update_does_not_depend_on_the_micro_batches(source):
    opened, gradients = source("llava", "trained"), []
    columns = {"rewards": torch.tensor([1.0, 0, 0, 1, 0.5, 0]), "group_ids": torch.arange(6) % 2}
    for budget, checkpointing in ((1, False), (60, True), (2048, False)):
        policy = make_policy(opened, activation_checkpointing=checkpointing)
        grpo = ALGORITHM_REGISTRY["grpo"](policy, kl_coef=0.1, max_tokens_per_microbatch=budget)
        gradients.append(tiny.applied_gradient(grpo, batch_of(opened, ROWS, **columns)))
    tiny.assert_same_direction(gradients[0], gradients[2])
    tiny.assert_same_direction(gradients[1], gradients[2])


def test_kto_keeps_an_image_of_a_later_turn_with_its_prompt(source, monkeypatch):
    opened = source("llava")
    first, later, other = (task_of(opened, "what?", [image]) for image in (A, B, WIDE))
    prompt = (*first.prompt_ids, 10, *later.prompt_ids)
    mask = tuple(t == len(first.prompt_ids) for t in range(len(prompt)))
    traces = [
        Trace((*prompt, 11), (*mask, True), images=first.images + later.images),
        Trace(
            (*other.prompt_ids, 12), (False,) * len(other.prompt_ids) + (True,), images=other.images
        ),
    ]
    kto, scored = ALGORITHM_REGISTRY["kto"](make_policy(opened)), []
    score = kto.logprobs
    monkeypatch.setattr(kto, "logprobs", lambda batch: scored.append(batch) or score(batch))
    kto.prepare(Batch.from_traces(traces, rewards=torch.tensor([1.0, 0.0])))
    assert scored[0].sequences() == [[*prompt, 12], [*other.prompt_ids, 11]]
    assert scored[0].images == tuple(trace.images for trace in traces)


def test_the_token_budget_counts_an_image_once_but_another_image_again(source):
    opened = source("llava")
    policy, batch = make_policy(opened), batch_of(opened, [ROWS[0], ROWS[2], ROWS[4]])
    budget = batch["input_ids"].shape[1] + 4
    assert sorted(map(sorted, policy.split(batch, budget))) == [[0, 2], [1]]


@pytest.mark.parametrize(("kind", "fast_path"), PATHS)
def test_greedy_answers_are_those_of_transformers(source, saved, kind, fast_path):
    opened, processor = source(kind), AutoProcessor.from_pretrained(saved(kind))
    policy = make_policy(opened, fast_path=fast_path)
    params = SamplingParams(max_new_tokens=4, temperature=0, repetition_penalty=1.5)
    tasks = [task_of(opened, text, pictures) for text, pictures, _ in ROWS[:5]]
    sampler = VisionSampler(policy, opened.tokenizer, stop_tokens=(), max_concurrent=4)
    traces = sampler.sample([Request(t.prompt_ids, params, 0, images=t.images) for t in tasks])
    for (text, pictures, _), trace in zip(ROWS, traces, strict=False):
        expected = policy.model.generate(
            **prompt_inputs(processor, text, pictures),
            max_new_tokens=4,
            repetition_penalty=1.5,
            eos_token_id=[],
            pad_token_id=0,
        )
        assert list(trace.token_ids) == expected[0].tolist()
    batch = Batch.from_traces(traces)
    torch.testing.assert_close(
        policy.score(batch).logprobs, batch["sampler_logprobs"], atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("fast_path", [True, False])
def test_a_sampled_image_token_is_only_a_token(source, saved, fast_path):
    opened = source("llava")
    policy, answer = make_policy(opened, fast_path=fast_path), [opened.processor.image_token_id, 9]
    batch = batch_of(opened, [("what?", [A], answer)])
    inputs = prompt_inputs(AutoProcessor.from_pretrained(saved("llava")), "what?", [A])
    expected = policy.model.generate(
        **inputs,
        max_new_tokens=2,
        prefix_allowed_tokens_fn=lambda _, ids: [answer[len(ids) - inputs["input_ids"].shape[1]]],
        output_logits=True,
        return_dict_in_generate=True,
    )
    expected = torch.cat(expected.logits).log_softmax(-1)[[0, 1], answer]
    torch.testing.assert_close(policy.score(batch).logprobs[0, -2:], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("tower", "expected"), [("frozen", [2, 2, 2]), ("trained", [2, 6, 8])])
def test_an_image_is_encoded_once_for_a_group_and_by_a_frozen_tower_once_at_all(
    source, tower, expected
):
    opened = source("llava", tower)
    policy = make_policy(opened)
    calls, counts = count_encodings(policy), []
    grpo = ALGORITHM_REGISTRY["grpo"](policy, kl_coef=0.1)
    tasks, params = (
        [task_of(opened, "what?", [p]) for p in (A, B)],
        SamplingParams(max_new_tokens=3),
    )
    requests = [
        Request(t.prompt_ids, params, seed, images=t.images) for seed in range(4) for t in tasks
    ]
    sampler = VisionSampler(policy, opened.tokenizer)
    traces = sampler.sample(requests)
    counts.append(len(calls))
    rewards = torch.arange(8.0)
    grpo.training_step(Batch.from_traces(traces, rewards=rewards, group_ids=rewards.long() % 2))
    counts.append(len(calls))
    sampler.sample(requests)
    assert [*counts, len(calls)] == expected


def test_the_cache_lets_the_least_recently_used_features_go():
    cache, images = FeatureCache(megabytes=1), [Image(str(n), b"") for n in range(4)]
    features = torch.zeros(2**17)
    cache.add(images[0], features)
    cache.add(images[1], features)
    cache.get(images[0])
    cache.add(images[2], features)
    assert [cache.get(image) is not None for image in images] == [True, False, True, False]
    cache.add(images[3], torch.zeros(2**19))
    assert cache.get(images[3]) is None


@pytest.mark.parametrize("peft", [None, PeftConfig(), PeftConfig(target_modules=("q_proj",))])
@pytest.mark.parametrize("tower", ["frozen", "trained"])
def test_the_tower_learns_only_if_it_is_asked_to(source, tower, peft):
    model = load_for_training(source("idefics3", tower), "language", peft)
    trained = [name for name, weight in model.named_parameters() if weight.requires_grad]
    assert any("text_model" in name for name in trained)
    assert any("vision_model" in n or "connector" in n for n in trained) == (tower == "trained")
    adapted = [name for name, _ in model.named_parameters() if "lora" in name]
    assert adapted == (trained if peft else [])


def test_tokens_and_images_that_disagree_are_an_error(source):
    opened = source("llava")
    policy, batch = make_policy(opened), batch_of(opened, ROWS[:1])
    with pytest.raises(InputError, match="image tokens but no images"):
        policy.score(Batch(batch))
    with pytest.raises(InputError, match="16 image tokens, but its images have 32 features"):
        policy.score(Batch(batch, images=[batch.images[0] * 2]))
    with pytest.raises(InputError, match="loss mask covers an image"):
        policy.score(batch.with_columns(loss_mask=batch["attention_mask"].cumsum(1) > 1))


@on_each_device
def test_a_program_can_wrap_its_own_model_and_compute_in_bfloat16(source, saved, device):
    model = AutoModelForImageTextToText.from_pretrained(saved("llava"))
    processor, opened = AutoProcessor.from_pretrained(saved("llava")), source("llava")
    expected = torch.cat([answer_logprobs(model, processor, *row) for row in ROWS]).detach()
    policy = VisionPolicy(model.to(device), processor, compute_dtype=torch.bfloat16)
    batch = batch_of(opened, ROWS)
    logprobs = policy.score(batch).logprobs.cpu()[batch["loss_mask"]]
    torch.testing.assert_close(logprobs, expected, atol=0.2, rtol=0)

    task = task_of(opened, "both", [A, WIDE])
    request = Request(task.prompt_ids, SamplingParams(max_new_tokens=20), images=task.images)
    sampler = VisionSampler(policy, opened.tokenizer, stop_tokens=())
    sampled = Batch.from_traces(sampler.sample([replace(request, seed=s) for s in range(2)]))
    gaps = policy.score(sampled).logprobs.cpu() - sampled["sampler_logprobs"]
    assert gaps.abs()[sampled["loss_mask"]].mean() < 0.05
