"""The steps that every algorithm shares."""

import statistics
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, Protocol, TypeVar, get_args

import torch
from torch import Tensor
from transformers import PreTrainedModel

from thinkrl.algorithms.config import AlgorithmConfig
from thinkrl.algorithms.routing import Routing, TrainedMixture
from thinkrl.algorithms.teachers.teacher import Teacher, TeacherServer
from thinkrl.data.batch import Batch
from thinkrl.data.records import Episode
from thinkrl.engine.base import EngineFactory, Trainable
from thinkrl.engine.config import OptimizerChoice
from thinkrl.engine.ddp import DDPEngine
from thinkrl.engine.microbatching import MicroBatches
from thinkrl.engine.moving_average import MovingAverage
from thinkrl.engine.optimizers.building import OptimizerFactory
from thinkrl.engine.optimizers.precision import set_precision
from thinkrl.engine.ranks import ALONE
from thinkrl.models.family import find_family
from thinkrl.models.kernels.divergence import Divergence, DivergenceName
from thinkrl.models.loading.source import ModelSource
from thinkrl.models.policies.base import Policy, Quantity, Scores
from thinkrl.models.policies.budget import (
    CPU_BUDGET,
    CPU_STORED,
    MemoryBudget,
    MemoryDemand,
    Workload,
)
from thinkrl.models.policies.causal import CausalPolicy
from thinkrl.models.policies.offloading import OffloadedWeights, own_weights
from thinkrl.models.policies.transformer import TransformerPolicy
from thinkrl.utils.accelerator import accelerator_of
from thinkrl.utils.errors import InputError
from thinkrl.utils.seeding import derive_seed


class Saveable(Protocol):
    """Something that a run hands over when it ends."""

    def save_pretrained(self, folder: str | Path) -> None:
        """Write it for `from_pretrained`."""


DataKind = Literal["prompts", "demonstrations", "pairs", "labelled", "steps"]
ConfigT = TypeVar("ConfigT", bound=AlgorithmConfig)


class Algorithm(ABC, Generic[ConfigT]):
    """An objective, and the updates that it makes to a policy.

    A subclass writes up to three methods, which run in this order:

    1. `annotate` sees a whole batch, without gradients, and adds columns such as advantages.
    2. `weigh` sees the rows of one update, and fixes each token's weight in the loss.
    3. `loss` sees any part of those rows, and returns its weighted sum.

    As the weights are fixed before the split, how the rows are split changes only rounding. On
    several ranks, each runs the first two on all the rows, and the third on its share of them.
    For a mixture of experts, the balancing loss that its config asks for is added to `loss`.

    Args:
        model: A transformers model, or a `Policy`.
        ref_model: The reference, if the settings need one. By default, `model` as it is now.
        teacher_model: The teacher, if the settings need one. It must have the same tokenizer. If
            it is `model` itself, it is copied.
        teacher_update_rate: How far that copy moves to the policy after each update.
        max_tokens_per_microbatch: The most tokens in one forward pass. It only affects memory and
            speed. By default it suits the device.
        seed: Orders the mini-batches, and decides any stochastic rounding.
        optimizer: The `optimizer` section of a config, or just its name, or an optimiser's class.
        make_engine: Internal. The trainer passes what applies the gradients, and may shard them.
        workload: Internal. The trainer passes what else decides how a GPU's memory is used.
        **settings: The keys of `config_class`.

    Attributes:
        config_class: Its settings, a subclass of `AlgorithmConfig`.
        config: Their values.
        policy: The `Policy` that is trained.
        data_kind: What it learns from: `prompts` to sample from, or rows that hold completions.
        policy_class: What a plain transformers model is wrapped in. `CausalPolicy` stands for the
            policy of the model's own family.
    """

    config_class: ClassVar[type[AlgorithmConfig]] = AlgorithmConfig
    data_kind: ClassVar[DataKind] = "prompts"
    policy_class: ClassVar[type[TransformerPolicy]] = CausalPolicy
    config: ConfigT

    def __init__(
        self,
        model: PreTrainedModel | Policy,
        ref_model: PreTrainedModel | Policy | None = None,
        *,
        teacher_model: PreTrainedModel | Policy | TeacherServer | None = None,
        teacher_update_rate: float = 0.0,
        max_tokens_per_microbatch: int | None = None,
        seed: int = 0,
        optimizer: str | type[torch.optim.Optimizer] | Mapping[str, Any] = "adamw",
        make_engine: EngineFactory = DDPEngine,
        workload: Workload | None = None,
        **settings: Any,
    ) -> None:
        self.config = self.config_class.parse(settings)  # type: ignore[assignment]
        self.seed = seed
        self.num_updates = 0
        self.policy = self._as_policy(model)
        self.config.extend_policy(self.policy)
        section = optimizer if isinstance(optimizer, Mapping) else {"name": optimizer}
        factory = OptimizerFactory(self.config, OptimizerChoice.parse(section, "optimizer"), seed)
        factory.check(self.policy.device)
        # The reference is copied from the rounded weights, so that the two start out equal.
        set_precision(factory.choice, [self.policy])
        self._averages: dict[str, MovingAverage] = {}
        self._reference = self._make_reference(model, ref_model)
        self._teacher_model = self._make_teacher(model, teacher_model, teacher_update_rate)
        self.setup()
        trainables = self.trainables()
        trained = [item.module for item in trainables.values() if isinstance(item.module, Policy)]
        set_precision(factory.choice, [policy for policy in trained if policy is not self.policy])
        policies = list(dict.fromkeys([*self.policies_to_shard(), *trained]))
        demand = MemoryDemand.of(policies)
        self._mixtures = TrainedMixture.among(trainables)
        self.engine = engine = make_engine(trainables, factory, policies)
        per_token = demand.per_token.divided(engine.layout.tensor, engine.layout.context)
        demand = MemoryDemand(per_token, engine.copied_bytes(demand.casts))
        self._offloaded: OffloadedWeights | None = None
        self.memory_budget = self._fit_to_device(demand, workload or Workload())
        tokens = max_tokens_per_microbatch or self.memory_budget.tokens
        self.max_tokens_per_microbatch = tokens
        stored = max_tokens_per_microbatch or self.memory_budget.stored or tokens
        for policy in policies:
            # Policies that are trained in one pass share the room, each by its size.
            room = self.memory_budget.room * demand.share_of(policy)
            policy.set_token_budget(
                stored, room, engine.ranks.maximum if engine.in_lockstep else None
            )

    @classmethod
    def make_policy(
        cls, model: PreTrainedModel, source: ModelSource | None = None, **options: Any
    ) -> TransformerPolicy:
        """Wrap a transformers model. The arguments are those of `Family.make_policy`.

        :meta private:
        """
        if cls.policy_class is CausalPolicy:
            return find_family(model.config).make_policy(model, source, **options)
        return cls.policy_class(model, **options)

    def setup(self) -> None:
        """Make any state of the algorithm's own. The config and the policy are there by now.

        An override calls `super().setup()`.
        """

    def trainables(self) -> dict[str, Trainable]:
        """Return what the optimiser updates. It is called once, after `setup`."""
        return {"policy": Trainable(self.policy, self.config.learning_rate)}

    def policies_to_shard(self) -> list[Policy]:
        """Return the policies to place and shard, besides any among the `trainables`.

        An override adds those that it scores and does not train.
        """
        own = (self.policy, self._reference, self._teacher_model)
        return [policy for policy in own if isinstance(policy, Policy)]

    def frozen_trainables(self) -> Collection[str]:
        """Return the trainables that the next update leaves alone."""
        return ()

    def outputs(self) -> dict[str, Saveable]:
        """Return what a finished run saves, by the name of its folder."""
        return {"model": self.policy}

    def keeps(self, group: Sequence[Episode]) -> bool:
        """Whether to train on a scored group. For each one refused, another prompt is sampled."""
        return True

    def wants_second_try(self, group: Sequence[Episode]) -> bool:
        """Whether to replace a scored group with one that is sampled with the config's hint."""
        return False

    def annotate(self, batch: Batch) -> Batch:
        """Add the columns that stay fixed for all the updates made from this batch."""
        return batch

    def minibatches(self, batch: Batch) -> Iterator[Batch]:
        """Yield the rows of each update to make from a prepared batch."""
        yield batch

    def weigh(self, batch: Batch) -> Batch:
        """Add the loss weights of one update, and leave out rows that cannot contribute."""
        return batch

    @abstractmethod
    def loss(self, part: Batch) -> dict[str, Tensor]:
        """Return `loss` and any metrics, as scalars that add up over the parts of an update."""

    def after_update(self, batch: Batch) -> dict[str, float]:
        """Update any state from the rows of an update, and return further metrics."""
        return {}

    def score(
        self, policy: Policy, batch: Batch, want: Sequence[Quantity] = ("logprobs",)
    ) -> Scores:
        """Score a batch of any size without gradients, with the passes divided among the ranks."""
        return self.engine.data_parallel.score(policy, batch, self.max_tokens_per_microbatch, want)

    def logprobs(self, batch: Batch) -> Tensor:
        """Return the policy's log-probs `[B, T]` for a batch of any size, without gradients."""
        return self.score(self.policy, batch).logprobs

    def reference_logprobs(self, batch: Batch) -> Tensor:
        """Return the reference's log-probs `[B, T]`: the batch's own, if it has them."""
        if "ref_logprobs" in batch:
            return batch["ref_logprobs"]
        if self._reference is None:
            raise InputError(f"{self.config_class.__name__}.needs_reference must be true for this.")
        with self._offloaded.on_device() if self._offloaded else nullcontext():
            return self.score(self._reference, batch).logprobs

    @property
    def has_teacher_logits(self) -> bool:
        """Whether `teacher_divergence` can be called: the teacher is not a server."""
        return self._with_teacher().has_distribution

    def teacher_logprobs(self, batch: Batch) -> Tensor:
        """Return the teacher's log-probs `[B, T]`: the batch's own, if it has them."""
        if "teacher_logprobs" in batch:
            return batch["teacher_logprobs"]
        return self._with_teacher().logprobs(batch, self.max_tokens_per_microbatch)

    def teacher_divergence(
        self,
        part: Batch,
        divergence: DivergenceName = "reverse_kl",
        *,
        jsd_beta: float = 0.5,
        want: Sequence[Quantity] = (),
    ) -> Scores:
        """In `loss`, compare the policy with the teacher over the whole vocabulary.

        Args:
            part: The rows of one pass.
            divergence: `reverse_kl` is KL(policy, teacher), and `forward_kl` the other way round.
            jsd_beta: For `jsd`, the teacher's share of the mixture.
            want: Other quantities to take from the same pass of the policy.

        Returns:
            Those, the differentiable `divergence`, and `teacher_kl`.
        """
        if divergence not in get_args(DivergenceName) or not 0 < jsd_beta < 1:
            names = ", ".join(get_args(DivergenceName))
            raise InputError(f"A divergence is one of {names}, with jsd_beta between 0 and 1.")
        return self._with_teacher().compare(part, Divergence(divergence, jsd_beta), want)

    def teacher_kl_by_row(self, batch: Batch) -> Tensor:
        """Return `[B]`: the reverse KL, summed over each row of a batch of any size.

        :meta private:
        """
        return self._with_teacher().kl_by_row(batch, self.max_tokens_per_microbatch)

    def saved_bytes(self) -> tuple[int, int]:
        """Return the sizes of the trained weights, and of all else in a checkpoint.

        :meta private:
        """
        weights, state = self.engine.saved_bytes()
        return weights, state + sum(average.num_bytes for average in self._averages.values())

    def prepare(self, batch: Mapping[str, Any]) -> Batch:
        """Check a batch or a plain dict, and `annotate` it unless that has been done."""
        return self._prepare(batch, derive_seed(self.seed, "scoring", self.num_updates))

    def compute_loss(self, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        """Return the differentiable `loss` of a whole batch, and its parts. Nothing is updated."""
        routing = self._routing(self.prepare(batch))
        batch = self.weigh(routing.batch)
        if batch.num_rows == 0:
            weights = (weight for weight in self.policy.parameters() if weight.requires_grad)
            return routing.finish_whole({"loss": next(weights).flatten()[:0].sum()})
        with routing.recording():
            terms = self.loss(batch)
        return routing.finish_whole(terms)

    @torch.enable_grad()
    def training_step(self, batch: Mapping[str, Any]) -> dict[str, float]:
        """Make exactly one optimiser update from all the rows, and return its metrics."""
        batch, update = self.prepare(batch), None
        while update is None:
            terms = self._accumulate(batch)
            update = self.engine.step(self.frozen_trainables())
        self.num_updates += 1
        for average in self._averages.values():
            average.after_update(self.engine, self.num_updates)
        return terms | update | self.after_update(batch)

    @torch.no_grad()
    def evaluate(self, batch: Mapping[str, Any]) -> dict[str, float]:
        """Return the loss of a batch of any size, and its parts. Nothing is updated."""
        # With one seed, any noise in scoring is the same at every evaluation.
        return self._accumulate(self._prepare(batch, seed=0))

    def learn(self, batch: Mapping[str, Any]) -> dict[str, float]:
        """Make every update that a batch is good for, and return the means of their metrics."""
        history = defaultdict(list)
        for minibatch in self.minibatches(self.prepare(batch)):
            for name, value in self.training_step(minibatch).items():
                history[name].append(value)
        means = {name: statistics.fmean(values) for name, values in history.items()}
        return {**means, "skipped_updates": sum(history["skipped_updates"])}

    def state_dict(self) -> dict[str, Any]:
        """Return all that training changes, as nested dicts of tensors and JSON values."""
        state = {"engine": self.engine.state_dict(), "num_updates": self.num_updates}
        averages = {name: own.state_dict(self.engine) for name, own in self._averages.items()}
        return state | ({"averages": averages} if averages else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self.engine.load_state_dict(state["engine"])
        self.num_updates = state["num_updates"]
        for name, average in self._averages.items():
            average.load_state_dict(self.engine, state.get("averages", {}).get(name, {}))

    def _make_reference(
        self, model: object, given: PreTrainedModel | Policy | None
    ) -> Policy | None:
        if not self.config.needs_reference:
            return None
        if given is model:
            raise InputError("ref_model is the model that is trained. Pass None to copy it.")
        reference = self.policy.frozen_copy() if given is None else self._as_policy(given)
        if every := self.config.reference_sync_every:
            rate = self.config.reference_sync_rate
            self._averages["reference"] = MovingAverage(reference, self.policy, rate, every)
        return reference

    def _make_teacher(
        self, model: object, given: PreTrainedModel | Policy | TeacherServer | None, rate: float
    ) -> Policy | TeacherServer | None:
        if not self.config.needs_teacher:
            return None
        if given is None:
            raise InputError("These settings need a teacher. Pass teacher_model.")
        if isinstance(given, TeacherServer):
            return given
        teacher = self.policy.frozen_copy() if given is model else self._as_policy(given)
        if rate:
            self._averages["teacher"] = MovingAverage(teacher, self.policy, rate)
        return teacher

    def _with_teacher(self) -> Teacher:
        if self._teacher_model is None:
            raise InputError(f"{self.config_class.__name__}.needs_teacher must be true for this.")
        return Teacher(self._teacher_model, self.policy, self.engine)

    def _fit_to_device(self, demand: MemoryDemand, workload: Workload) -> MemoryBudget:
        if (card := accelerator_of(self.policy.device)) is None:
            return MemoryBudget(CPU_BUDGET, stored=CPU_STORED)
        stays = self.engine.in_lockstep or "reference" in self._averages
        movable = own_weights(self._reference, self.policy) if self._reference and not stays else []
        size = sum(weight.nbytes for weight in movable)
        fit = partial(demand.budget, card, workload, self.engine.bytes_to_come(), size)
        # Ranks in lockstep must make the same passes, so the fullest card decides for all.
        ranks = self.engine.ranks if self.engine.in_lockstep else ALONE
        budget = min(ranks.all_gather(fit, "fitting the model"))
        if budget.offloads_reference:
            self._offloaded = OffloadedWeights(movable)
        return budget

    def _prepare(self, batch: Mapping[str, Any], seed: int) -> Batch:
        batch = Batch.from_mapping(batch).to(self.policy.device)
        if batch.prepared:
            return batch
        with torch.no_grad():
            return self.annotate(self.policy.prepare(batch, seed)).as_prepared()

    def _accumulate(self, batch: Batch) -> dict[str, float]:
        """Add up the terms of the loss part by part, and its gradient unless gradients are off."""
        routing = self._routing(batch)
        batch = routing.without_repeats(self.weigh(routing.batch))
        ranks = self.engine.data_parallel
        share = ranks.split(batch, self.policy, self.max_tokens_per_microbatch)
        routing.count_ahead(len(share.own))
        self.engine.expect_passes(len(share.own))
        passes = partial(self._make_passes, batch, share, routing)
        sums = ranks.make_passes(passes, "updating the weights")
        totals = {"loss": 0.0}
        for of_rank in ranks.of_each_share(sums, "updating the weights"):
            totals |= {name: totals.get(name, 0.0) + value for name, value in of_rank.items()}
        return routing.finish(totals)

    def _make_passes(self, batch: Batch, share: MicroBatches, routing: Routing) -> dict[str, float]:
        own: dict[str, Tensor] = {}
        for part, counts in share.of(batch):
            terms = self._make_pass(part, counts, routing)
            if counts:
                own |= {name: term + own.get(name, 0) for name, term in terms.items()}
        return {name: float(total) for name, total in own.items()}

    def _make_pass(self, part: Batch, counts: bool, routing: Routing) -> dict[str, Tensor]:
        with routing.recording() if counts else nullcontext():
            terms = self.loss(part)
        if torch.is_grad_enabled():
            self.engine.backward(routing.plus_latest(terms["loss"] * counts))
        # The graph's small nodes lie among the freed activations, which the next pass could not
        # reuse as one block while they live.
        return {name: term.detach() for name, term in terms.items()}

    def _routing(self, batch: Batch) -> Routing:
        frozen, budget = self.frozen_trainables(), self.max_tokens_per_microbatch
        return Routing(self._mixtures, frozen, batch, self.engine, budget)

    def _as_policy(self, model: PreTrainedModel | Policy) -> Policy:
        return model if isinstance(model, Policy) else self.make_policy(model)
