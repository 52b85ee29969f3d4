"""Writes `trl_cases.json` by running TRL's own trainers. Run it with a Python that has TRL 1.20.

The trainers' log-probs are replaced by a table, so that the gradient is that of the loss alone.
"""

import json
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import trl
from datasets import Dataset
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl.experimental.online_dpo import OnlineDPOConfig, OnlineDPOTrainer
from trl.trainer.callbacks import SyncRefModelCallback
from trl.trainer.distillation_trainer import _chunked_divergence_loss

ROWS, LENGTH = 4, 5
MASK = torch.arange(LENGTH) < torch.tensor([5, 3, 4, 2])[:, None]
COMMON = {"use_cpu": True, "bf16": False, "report_to": "none", "gradient_checkpointing": False}


def numbers(*shape, scale=1.0):
    return (torch.randn(*shape) * scale).round(decimals=2).double().round(decimals=2)


def trainer_of(kind, config_class, settings, rows=None, **arguments):
    vocab = Tokenizer(models.WordLevel({"a": 0, "b": 1, "e": 2}, unk_token="a"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=vocab, eos_token="e", pad_token="e")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    folder = tempfile.mkdtemp()
    LlamaForCausalLM(LlamaConfig(vocab_size=3, num_hidden_layers=1, **sizes)).save_pretrained(
        folder
    )
    tokenizer.save_pretrained(folder)
    rows = Dataset.from_list(rows or [{"prompt": "a"}] * 8)
    config = config_class(folder, **COMMON, **settings)
    trainer = kind(folder, args=config, train_dataset=rows, processing_class=tokenizer, **arguments)
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    return trainer


def zero_reward(completions, **_):
    return [0.0] * len(completions)


def result(inputs, loss, **variables):
    gradients = torch.autograd.grad(loss, list(variables.values()))
    expected = {f"grad_{n}": g.tolist() for n, g in zip(variables, gradients, strict=True)}
    return {"inputs": {n: v.tolist() for n, v in inputs.items()}, "loss": loss.item(), **expected}


def grpo(**settings):
    logprobs = (-numbers(ROWS, LENGTH).abs()).requires_grad_()
    old, entropy = logprobs.detach() + numbers(ROWS, LENGTH, scale=0.4), numbers(ROWS, LENGTH).abs()
    advantages = torch.tensor([1.5, -0.5, 0.25, -1.25]).double()
    settings |= {"per_device_train_batch_size": ROWS, "num_generations": 2}
    trainer = trainer_of(trl.GRPOTrainer, trl.GRPOConfig, settings, reward_funcs=zero_reward)
    trainer._get_per_token_logps_and_entropies = lambda *_, **__: (logprobs, entropy, None)
    ids = torch.zeros(ROWS, LENGTH).long()
    batch = {"prompt_ids": ids, "prompt_mask": ids + 1, "completion_ids": ids}
    batch |= {"completion_mask": MASK.long(), "num_items_in_batch": MASK.sum().double()}
    batch |= {"advantages": advantages, "old_per_token_logps": old}
    inputs = {"logprobs": logprobs, "old": old, "entropy": entropy, "advantages": advantages}
    return result(inputs, trainer._compute_loss(trainer.model, batch), logprobs=logprobs)


def normalize_then_sum():
    scores, weights = numbers(2, 8).tolist(), [1.0, 0.3]
    scores[1] = [100 * score for score in scores[1]]
    scores[1][2] = None
    rewards = [lambda own=own, **_: own for own in scores]
    settings = {"multi_objective_aggregation": "normalize_then_sum", "reward_weights": weights}
    settings |= {"per_device_train_batch_size": 8, "num_generations": 4, "max_completion_length": 2}
    trainer = trainer_of(trl.GRPOTrainer, trl.GRPOConfig, settings, reward_funcs=rewards)
    advantages = trainer._generate_and_score_completions([{"prompt": "a"}] * 8)["advantages"]
    return {"scores": scores, "weights": weights, "advantages": advantages.tolist()}


def dpo(**settings):
    logprobs, reference = (-numbers(ROWS, LENGTH).abs() for _ in range(2))
    logprobs.requires_grad_()
    rows = [{"prompt": "a", "chosen": "a", "rejected": "b"}] * 2
    trainer = trainer_of(trl.DPOTrainer, trl.DPOConfig, settings | {"beta": 0.7}, rows)
    trainer.precompute_ref_logps = True
    mask = torch.nn.functional.pad(MASK, (1, 0)).long()
    chosen, rejected = (reference * MASK).sum(1).chunk(2)
    batch = {"input_ids": mask, "attention_mask": mask, "completion_mask": mask}
    batch |= {"ref_chosen_logps": chosen, "ref_rejected_logps": rejected}
    logged = {"entropy": reference, "mean_logits": reference, "is_top1": MASK}
    outputs = SimpleNamespace(log_probs=logprobs * MASK, **logged)
    loss = trainer._compute_loss(lambda **_: outputs, batch, False)
    return result({"logprobs": logprobs, "reference": reference}, loss, logprobs=logprobs)


def online_dpo():
    logprobs, reference = (-numbers(ROWS, LENGTH).abs() for _ in range(2))
    logprobs.requires_grad_()
    rewards, losses = torch.tensor([1.0, 0.0, 0.5, 2.0]), []
    settings = {"beta": 0.7, "max_length": 64, "max_new_tokens": 8}
    trainer = trainer_of(OnlineDPOTrainer, OnlineDPOConfig, settings, reward_funcs=zero_reward)
    ids, tables = torch.zeros(ROWS, LENGTH).long(), iter([logprobs, reference])
    trainer._generate = lambda *_: (ids, ids + 1, ids, MASK.long(), None)
    trainer._forward = lambda *_: next(tables)
    trainer._calculate_rewards_from_functions = lambda **_: rewards
    trainer.accelerator.backward = lambda loss, **_: losses.append(loss)
    trainer.training_step(trainer.model, {"prompt": ["a", "a"]})
    inputs = {"logprobs": logprobs, "reference": reference, "rewards": rewards}
    return result(inputs, losses[0], logprobs=logprobs)


def divergence(beta):
    inputs = {"hidden": numbers(3, 2), "weight": numbers(5, 2), "bias": numbers(5)}
    inputs = {name: value.float().requires_grad_() for name, value in inputs.items()}
    teacher = {"teacher_hidden": numbers(3, 3).float(), "teacher_weight": numbers(5, 3).float()}
    loss, _, _ = _chunked_divergence_loss(
        inputs["hidden"][None],
        teacher["teacher_hidden"][None],
        inputs["weight"],
        teacher["teacher_weight"],
        torch.ones(1, 3),
        beta,
        student_lm_head_bias=inputs["bias"],
        student_final_logit_softcapping=3.0,
        teacher_logit_scale=0.5,
        temperature=0.8,
    )
    return result(inputs | teacher, loss, **inputs)


def reference_sync():
    policy, reference = (torch.nn.ParameterList([numbers(4)]) for _ in range(2))
    inputs = {"policy": policy[0].tolist(), "reference": reference[0].tolist()}
    SyncRefModelCallback._sync_target_model(policy, reference, 0.6)
    return inputs | {"synced": reference[0].tolist()}


if __name__ == "__main__":
    torch.manual_seed(0)
    cases = {
        "trl": trl.__version__,
        "mask": MASK.int().tolist(),
        "sapo": grpo(loss_type="sapo"),
        "top_entropy": grpo(loss_type="dapo", top_entropy_quantile=0.4),
        "normalize_then_sum": normalize_then_sum(),
        **{name: dpo(loss_type=[name]) for name in ("hinge", "apo_zero", "apo_down", "sft")},
        "weighted": dpo(loss_type=["sigmoid", "apo_zero", "sft"], loss_weights=[0.8, 0.2, 1.0]),
        "online_dpo": online_dpo(),
        **{n: divergence(b) for n, b in (("forward_kl", 0.0), ("jsd", 0.3), ("reverse_kl", 1.0))},
        "reference_sync": reference_sync(),
    }
    lines = (f"  {json.dumps(name)}: {json.dumps(case)}" for name, case in cases.items())
    Path(__file__).with_suffix(".json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
