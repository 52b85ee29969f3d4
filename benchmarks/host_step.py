"""Measure the CPU time and memory that one training step costs the host, with the model stubbed.

    python benchmarks/host_step.py
    python benchmarks/host_step.py --varied algorithm=dapo algorithm.minibatches=16
    python benchmarks/host_step.py algorithm=ppo

A step samples 16 completions of 2,000 tokens for each of 512 prompts of 128 tokens. It runs at
that size and with a tenth of the prompts, each time in a new process with one thread. Arguments
with a `=` override the config.

Counted, all through ThinkRL's own code: making each `Trace` from Python lists of ids and log-probs,
as a vLLM server's reply holds them, and making those lists; decoding the text with a byte-level
tokenizer; the episodes; one round trip of them all through pickle, as ranks exchange them; a reward
function; the rollout's metrics; the `Batch`; `Algorithm.learn`, with every pass of the policy, the
reference and the critic, each with its split and its prefix tree; and the sample log. So is the
tensor arithmetic of each pass, which a GPU would take over: gathering the scores, the loss and its
gradient. It is shown as a phase of its own, and is part of the total.

Not counted: the model's trunk and head, in whose place stands one multiplication for each token;
HTTP, parsing JSON and `VLLMSampler`'s search for stop tokens; reading and rendering the prompts;
the transport between ranks. One rank makes every pass, so none is divided among ranks.

Time is the process's CPU time. Memory is its peak resident size in the step, less its size before,
which only Linux reports.
"""

import argparse
import multiprocessing
import pickle
import re
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from itertools import islice, product
from pathlib import Path
from string import ascii_lowercase
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from thinkrl import load_config
from thinkrl.algorithms import Algorithm
from thinkrl.config.run_layout import SAMPLES
from thinkrl.data import Batch, Trace
from thinkrl.data.prompts import PromptRenderer
from thinkrl.data.records import Row, Task
from thinkrl.models import Scores
from thinkrl.models.policies.causal import CausalPolicy
from thinkrl.rewards.weighted import WeightedRewards
from thinkrl.rollouts.base import Groups, SingleTurnRollout
from thinkrl.rollouts.runner import Runner
from thinkrl.sampling.sampler import Request
from thinkrl.training.saving.run_folder import RunFolder
from thinkrl.training.schema import Config, find_algorithm
from thinkrl.training.sources.online import Rollouts, RolloutSource

NUM_PROMPTS, GROUP_SIZE, PROMPT_LENGTH = 512, 16, 128
MEAN_LENGTH, LONGEST = 2_000, 20_000
VOCAB_SIZE, TOKENS_PER_PASS = 50_000, 16_384
ARITHMETIC = "the passes' tensor arithmetic, which a GPU would do"

seconds: Counter[str] = Counter()


@contextmanager
def timed(phase: str) -> Iterator[None]:
    """Add a block's CPU time to a phase, apart from that of any phases within it."""
    start = time.process_time() - seconds.total()
    yield
    seconds[phase] += time.process_time() - seconds.total() - start


class StubSampler:
    """Writes random tokens. Varied lengths are log-normal, and the first is the longest."""

    def __init__(self, is_varied: bool) -> None:
        self._is_varied = is_varied
        self._rng = np.random.default_rng(0)

    def sample(self, requests: Sequence[Request]) -> list[Trace]:
        """Return a trace for each request."""
        lengths = np.full(len(requests), MEAN_LENGTH)
        if self._is_varied:
            drawn = self._rng.lognormal(0, 0.9, len(requests))
            lengths = (drawn / drawn.mean() * MEAN_LENGTH).astype(int).clip(2, LONGEST)
            lengths[0] = LONGEST
        with timed("traces"):
            return [self._trace(r.prompt_ids, n) for r, n in zip(requests, lengths, strict=True)]

    def sync_weights(self, version: int) -> dict[str, float]:
        """Do nothing."""
        return {}

    def _trace(self, prompt: tuple[int, ...], length: int) -> Trace:
        with timed("stub's lists"):
            tokens = self._rng.integers(VOCAB_SIZE, size=length).tolist()
            logprobs = (-self._rng.random(length, np.float32)).tolist()
        return Trace(
            (*prompt, *tokens),
            (False,) * len(prompt) + (True,) * len(tokens),
            (0.0,) * len(prompt) + tuple(logprobs),
            policy_version=0,
            finish_reason="stop_token",
        )


class ExchangingRunner(Runner):
    """Passes the episodes through pickle, as `Ranks.all_gather` does between processes."""

    def run(self, *arguments: Any) -> Groups:
        """Return copies of the episodes."""
        with timed("text and episodes"):
            groups = super().run(*arguments)
        with timed("exchange"):
            return pickle.loads(pickle.dumps(groups))


class StubPolicy(CausalPolicy):
    """Splits, packs and spreads as any causal policy does, around a trunk and head of no cost."""

    is_stubbed = False

    @timed("splits, trees and columns")
    def score(self, batch: Batch, want: Sequence[Any] = ("logprobs",)) -> Scores:
        """See `Policy.score`."""
        return super().score(batch, want)

    @timed(ARITHMETIC)
    def hidden_states(self, token_ids: Tensor, positions: Tensor, mixing: Any) -> Tensor:
        """Return `[N, 1]`. The check of the fast path, at the start, gets the model's own."""
        if not self.is_stubbed:
            return super().hidden_states(token_ids, positions, mixing)
        return (token_ids * (self.head.weight[0, 0] / VOCAB_SIZE))[:, None]

    @timed(ARITHMETIC)
    def _score_packed(self, *arguments: Any) -> Any:
        return super()._score_packed(*arguments)

    def _read(self, hidden: Tensor, targets: Tensor, batch: Batch, want: Sequence[Any]) -> Any:
        return dict.fromkeys(want, hidden[:, 0] - 0.5)


def reward(completion: str) -> float:
    """Return 0 or 1, each about as often."""
    return float(len(completion) % 2)


def make_tokenizer() -> PreTrainedTokenizerFast:
    """Return a byte-level tokenizer of made-up words, which have the usual four letters a token."""
    words = ("".join(letters) for letters in product(ascii_lowercase, repeat=4))
    tokens = [f"Ġ{w}" if n % 2 else w for n, w in enumerate(islice(words, VOCAB_SIZE))]
    backend = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, []))
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend)


def make_algorithm(config: Config) -> Algorithm[Any]:
    """Return the config's algorithm. Its reference and any critic are stubs too."""

    def policy() -> StubPolicy:
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
        made = StubPolicy(
            LlamaForCausalLM(LlamaConfig(vocab_size=256, num_hidden_layers=1, **sizes))
        )
        made.is_stubbed = True
        return made

    kind = find_algorithm(config.algorithm.name)
    settings = config.algorithm.model_dump(exclude={"name"}, exclude_unset=True)
    critic = {"critic": policy()} if getattr(kind.config_class, "has_critic", False) else {}
    algorithm = kind(policy(), max_tokens_per_microbatch=TOKENS_PER_PASS, **critic, **settings)
    algorithm.loss = timed(ARITHMETIC)(algorithm.loss)
    algorithm.engine.backward = timed(ARITHMETIC)(algorithm.engine.backward)
    return algorithm


def make_step(config: Config, is_varied: bool) -> Callable[[], None]:
    """Return what `Trainer` does in one step."""
    shape = config.rollout.prompts_per_step, PROMPT_LENGTH
    prompts = np.random.default_rng(1).integers(VOCAB_SIZE, size=shape).tolist()
    tasks = [Task(Row({"prompt": "text " * PROMPT_LENGTH}, ""), (), tuple(p)) for p in prompts]
    loader = SimpleNamespace(
        take=lambda count: tasks, state_dict=dict, epochs_at=dict, num_dropped=0
    )
    rollout = SingleTurnRollout(PromptRenderer(make_tokenizer(), config.data, None, LONGEST))
    algorithm, run = make_algorithm(config), RunFolder(config)
    source = RolloutSource(
        SimpleNamespace(train=loader),
        Rollouts(rollout, rollout),
        ExchangingRunner(lambda: StubSampler(is_varied)),
        WeightedRewards(config.rewards),
        config.rollout,
        config.train,
        algorithm,
    )

    def step() -> None:
        with timed("rewards, metrics and batch"):
            batch, seen = source.next_batch(1)
        with timed("splits, trees and columns"):
            algorithm.learn(batch)
        with timed("sample log"):
            run.log_samples(SAMPLES, 1, seen.groups)

    return step


def resident_gb(field: str) -> float:
    """Return `VmRSS`, the process's resident size, or `VmHWM`, its peak."""
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) * 1024 / 1e9


def measure(
    num_prompts: int, is_varied: bool, overrides: Sequence[str]
) -> tuple[Counter[str], float]:
    """Run one step, and return each phase's CPU seconds and the memory in GB."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "model": {"name": "stub"},
            "data": {"train": "stub"},
            "algorithm": "grpo",
            "rewards": [f"{__file__}:reward"],
            "rollout": {
                "prompts_per_step": num_prompts,
                "samples_per_prompt": GROUP_SIZE,
                "max_new_tokens": LONGEST,
            },
            "train": {"output_dir": folder},
        }
        step = make_step(load_config(settings, overrides), is_varied)
        # This resets the peak to the present size.
        Path("/proc/self/clear_refs").write_text("5")
        before = resident_gb("VmRSS")
        seconds.clear()
        step()
        return seconds, resident_gb("VmHWM") - before


def main() -> None:
    """Print the figures of both sizes, and their ratio."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--prompts", type=int, default=NUM_PROMPTS)
    parser.add_argument("--varied", action="store_true", help=f"Lengths of up to {LONGEST:,}.")
    options, totals = parser.parse_args(), []
    sizes = round(options.prompts / 10), options.prompts
    for size in sizes:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            phases, memory = pool.submit(measure, size, options.varied, options.overrides).result()
        totals.append((phases.total(), memory))
        print(f"{size} prompts: {phases.total():.2f} CPU seconds, {memory:.2f} GB")
        print("\n".join(f"  {time_taken:6.2f} {phase}" for phase, time_taken in phases.items()))
    time_ratio, memory_ratio = (whole / tenth for tenth, whole in zip(*totals, strict=True))
    print(
        f"{sizes[1] / sizes[0]:.2f} times the prompts take {time_ratio:.1f} times the time and "
        f"{memory_ratio:.1f} times the memory."
    )


if __name__ == "__main__":
    main()
