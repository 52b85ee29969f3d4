"""Distillation's losses, against transformers run on one row at a time."""

import peft
import pytest
import torch
from torch.distributions import Categorical, kl_divergence

from tests import tiny
from thinkrl import InputError
from thinkrl.algorithms.distill import Distill
from thinkrl.algorithms.grpo import GRPO
from thinkrl.data.batch import Batch, TeacherPrompt
from thinkrl.models import CausalPolicy

DIVERGENCES = ["reverse_kl", "forward_kl", "jsd"]


def plain_loss(student, teacher, rows, name, temperature=1.0, teacher_starts=None):
    """The mean over trained tokens, from whole logits. A teacher's start replaces 2 tokens."""
    terms = []
    for number, (ids, real, trained) in enumerate(
        zip(rows["input_ids"], rows["attention_mask"], rows["loss_mask"], strict=True)
    ):
        ids, trained = ids[real.bool()], trained[real.bool()].bool()
        seen = (
            ids
            if teacher_starts is None
            else torch.cat([torch.tensor(teacher_starts[number]), ids[2:]])
        )
        count = int(trained.sum())
        own, theirs = (
            model.eval()(input_ids=tokens[None]).logits[0, -count - 1 : -1, : tiny.VOCAB_SIZE]
            for model, tokens in ((student, ids), (teacher, seen))
        )
        p, q = (
            Categorical(logits=own / temperature),
            Categorical(logits=theirs.detach() / temperature),
        )
        m = Categorical(probs=0.3 * q.probs + 0.7 * p.probs)
        jsd = 0.3 * kl_divergence(q, m) + 0.7 * kl_divergence(p, m)
        terms.append(
            {"reverse_kl": kl_divergence(p, q), "forward_kl": kl_divergence(q, p)}.get(name, jsd)
        )
    return torch.cat(terms).mean()


def distill(student, teacher, name="reverse_kl", **settings):
    settings |= {"jsd_beta": 0.3} if name == "jsd" else {}
    options = {"divergence": name, "max_grad_norm": None, "learning_rate": 0}
    return Distill(student, teacher_model=teacher, **options | settings)


@pytest.mark.parametrize("name", DIVERGENCES)
def test_slicing_packing_and_micro_batching_change_only_rounding(name, monkeypatch):
    """The teacher is wider, has capped logits and a window, and is padded further."""
    monkeypatch.setattr("thinkrl.models.kernels.head._CPU_CHUNK", 700)
    student = tiny.make_model()
    teacher = tiny.make_model("gemma2", seed=1, hidden_size=48, vocab_size=tiny.VOCAB_SIZE + 3)
    teacher.set_attn_implementation("eager")
    rows = tiny.grouped_rows() | {"temperature": torch.full((12,), 0.7)}
    expected = plain_loss(student, teacher, rows, name, 0.7)
    gradient, kl = (
        tiny.gradient_of(expected, student),
        plain_loss(student, teacher, rows, "reverse_kl", 0.7),
    )

    for budget, is_fast in ((10_000, True), (25, True), (10_000, False)):
        policies = (CausalPolicy(model, fast_path=is_fast) for model in (student, teacher))
        algorithm = distill(*policies, name, max_tokens_per_microbatch=budget)
        metrics = algorithm.evaluate(rows)
        assert metrics["loss"] == pytest.approx(expected.item(), rel=1e-4)
        assert metrics["teacher_kl"] == pytest.approx(kl.item(), rel=1e-4)
        tiny.assert_same_direction(tiny.applied_gradient(algorithm, rows), gradient)
    assert all(weight.grad is None for weight in teacher.parameters())


@pytest.mark.parametrize("name", DIVERGENCES)
def test_a_head_with_an_adapter_gives_the_same(name):
    def adapted(seed):
        config = peft.LoraConfig(r=2, target_modules=["lm_head", "v_proj"], init_lora_weights=False)
        return peft.get_peft_model(tiny.make_model(seed=seed), config)

    student, rows = adapted(0), tiny.grouped_rows()
    for teacher in (adapted(1), tiny.make_model(seed=1)):
        gradient = tiny.gradient_of(plain_loss(student, teacher, rows, name), student)
        tiny.assert_same_direction(
            tiny.applied_gradient(distill(student, teacher, name), rows), gradient
        )


@pytest.mark.parametrize("settings", [*({"name": n} for n in DIVERGENCES), {"sampled_token": True}])
def test_a_student_that_is_its_own_teacher_has_no_loss_and_no_gradient(settings):
    student, rows = tiny.make_model(), tiny.grouped_rows()
    metrics = distill(student, student, **settings).training_step(rows)
    assert abs(metrics["loss"]) < 1e-6
    assert metrics["grad_norm"] < 1e-5
    assert (
        distill(student, tiny.make_model(seed=1), **settings).training_step(rows)["grad_norm"] > 0.1
    )


@pytest.mark.parametrize("form", ["distill", "grpo"])
def test_the_sampled_tokens_expected_gradient_is_that_of_the_reverse_kl(form):
    student, teacher = (
        tiny.make_model(seed=seed, vocab_size=6, bos_token_id=0, eos_token_id=0) for seed in (0, 1)
    )
    if form == "distill":
        algorithm = distill(student, teacher, sampled_token=True)
    else:
        algorithm = GRPO(student, teacher_model=teacher, teacher_coef=1, kl_coef=0)

    def gradient(algorithm, token):
        row = {
            "input_ids": [[3, 4, token]],
            "loss_mask": [[0, 0, 1]],
            "rewards": [1],
            "group_ids": [0],
        }
        return tiny.gradient_of(algorithm.compute_loss(row)["loss"], student)

    chances = student.eval()(input_ids=torch.tensor([[3, 4]])).logits[0, -1].softmax(0).tolist()
    expected = sum(chance * gradient(algorithm, token) for token, chance in enumerate(chances))
    tiny.assert_same_direction(expected, gradient(distill(student, teacher), 0))


def test_the_teachers_term_is_neither_centred_nor_scaled_with_the_rewards():
    student, teacher, rows = tiny.make_model(), tiny.make_model(seed=1), tiny.grouped_rows()
    shared = {"kl_coef": 0, "aggregation": "token_mean", "learning_rate": 0, "max_grad_norm": None}
    both = tiny.applied_gradient(
        GRPO(student, teacher_model=teacher, teacher_coef=0.5, **shared), rows
    )
    of_rewards = tiny.applied_gradient(GRPO(student, **shared), rows)
    of_teacher = tiny.applied_gradient(distill(student, teacher, sampled_token=True), rows)
    tiny.assert_same_direction(both, of_rewards + 0.5 * of_teacher)


@pytest.mark.parametrize("budget", [10_000, 20])
def test_a_teacher_with_its_own_prompts_is_aligned_by_position_in_the_completion(budget):
    """Rows that share their prompt and first tokens get different hints."""
    student, rows = tiny.make_model(), tiny.grouped_rows()
    starts = [tuple(range(5, 6 + row % 5)) for row in range(12)]
    batch = Batch.from_mapping(rows)
    batch.teacher_prompts = tuple(TeacherPrompt(start, 2) for start in starts)
    algorithm = distill(student, student, max_tokens_per_microbatch=budget)

    expected = plain_loss(student, student, rows, "reverse_kl", teacher_starts=starts)
    tiny.assert_same_direction(
        tiny.applied_gradient(algorithm, batch), tiny.gradient_of(expected, student)
    )
    total = algorithm.teacher_kl_by_row(batch).sum() / rows["loss_mask"].sum()
    assert float(total) == pytest.approx(expected.item(), rel=1e-4)


def test_a_teacher_follows_the_student_as_a_moving_average():
    student, rows = tiny.make_model(), tiny.grouped_rows()
    algorithm = GRPO(
        student,
        teacher_model=student,
        teacher_update_rate=0.25,
        teacher_coef=1,
        kl_coef=0,
        learning_rate=0.01,
    )
    average = tiny.make_model()
    for _ in range(2):
        algorithm.training_step(rows)
        for own, new in zip(average.parameters(), student.parameters(), strict=True):
            own.data = 0.75 * own.data + 0.25 * new.data
    actual = algorithm.teacher_logprobs(Batch.from_mapping(rows))
    torch.testing.assert_close(actual, tiny.score_one_by_one(average, rows)[0], atol=1e-4, rtol=0)


def test_a_missing_teacher_is_named():
    with pytest.raises(InputError, match="Pass teacher_model"):
        Distill(tiny.make_model())
