"""Runs under a launcher: trains each run of a JSON file, and records what this rank held."""

import gc
import json
import multiprocessing
import os
import platform
import resource
import signal
import sys
import threading
from pathlib import Path

import torch.distributed as dist

import thinkrl
import thinkrl.training.run
from tests import tiny
from thinkrl.data.loader import RowLoader
from thinkrl.engine.base import Engine
from thinkrl.models.kernels import cpu_linear as products
from thinkrl.models.kernels import fusing
from thinkrl.models.loading.source import ModelSource
from thinkrl.training import job
from thinkrl.training.trainer import Trainer

FILE_LIMITS = resource.getrlimit(resource.RLIMIT_FSIZE)
facts = {}
scored = []
joined = []


def share_of_digits(completion, **row):
    scored.append(completion)
    return tiny.share_of_digits(completion)


def shortness(steps):
    return 1 / len(steps[-1])


def only_one_group_varies(completion, prompt, **row):
    return tiny.share_of_digits(completion) if prompt == "0+1=" else 0.0


def signals_the_last_rank(completions, trainer_state, **columns):
    if trainer_state.global_step == 1 and dist.get_rank() == dist.get_world_size() - 1:
        signal.raise_signal(signal.SIGTERM)
    return [tiny.share_of_digits(completion) for completion in completions]


def fills_the_last_ranks_disk(completions, trainer_state, **columns):
    if trainer_state.global_step == 1 and dist.get_rank() == dist.get_world_size() - 1:
        for writer in (t for t in threading.enumerate() if t.name == "thinkrl-checkpoint"):
            writer.join()
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, FILE_LIMITS[1]))
    return [tiny.share_of_digits(completion) for completion in completions]


def fails_on_the_last_rank(completions, **columns):
    scored.append(completions)
    is_late = len(scored) > 3 and dist.get_rank() == dist.get_world_size() - 1
    return [] if is_late else [tiny.share_of_digits(completion) for completion in completions]


def breaks_the_last_ranks_data(completion, **row):
    facts["data_breaks"] = dist.get_rank() == dist.get_world_size() - 1
    return tiny.share_of_digits(completion)


def fills_the_last_ranks_memory(completions, trainer_state, **columns):
    is_last = dist.get_rank() == dist.get_world_size() - 1
    facts["memory_is_full"] = trainer_state.global_step == 1 and is_last
    return [tiny.share_of_digits(completion) for completion in completions]


def backward_unless_full(engine, loss, backward=Engine.backward):
    if facts.get("memory_is_full"):
        raise MemoryError
    backward(engine, loss)


def take_unless_broken(loader, count, take=RowLoader.take):
    if facts.get("data_breaks") and loader.state_dict()["position"]:
        raise thinkrl.InputError("The stream has broken.")
    return take(loader, count)


def local_size(tensor):
    tensor = getattr(tensor, "ds_tensor", tensor)
    return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).numel()


def load_and_measure(source, *args, load=ModelSource.load, **options):
    model = load(source, *args, **options)
    share = sum(map(local_size, model.parameters())) / model.num_parameters()
    facts.setdefault("loaded", []).append(share)
    return model


def kills_the_last_rank(completions, trainer_state, **columns):
    if trainer_state.global_step == 1 and dist.get_rank() == dist.get_world_size() - 1:
        for writer in (t for t in threading.enumerate() if t.name == "thinkrl-checkpoint"):
            writer.join()
        os.kill(os.getpid(), signal.SIGKILL)
    return [tiny.share_of_digits(completion) for completion in completions]


def fit_and_measure(trainer, trackers, fit=Trainer.fit):
    fit(trainer, trackers)
    algorithm = trainer._algorithm
    if algorithm.engine.ranks.count > 1:
        joined.append(algorithm.engine.ranks)
    states = algorithm.engine.optimizer.state.values()
    facts.update(
        processes=dist.get_world_size() if dist.is_initialized() else 1,
        weights=sum(map(local_size, algorithm.policy.parameters())),
        moments=sum(local_size(state["exp_avg"]) for state in states if "exp_avg" in state),
        scored=len(scored),
    )


def train(run):
    facts.clear()
    scored.clear()
    try:
        thinkrl.train(run["config"], run["overrides"], resume=run["resume"], progress=False)
    except thinkrl.ThinkRLError as error:
        facts["error"] = str(error)
    resource.setrlimit(resource.RLIMIT_FSIZE, FILE_LIMITS)
    return dict(facts)


def train_all(plan, **variables):
    os.environ.update(variables)
    results = {}
    for name, run in json.loads(plan.read_text()).items():
        print(f"Starting {name}", file=sys.stderr, flush=True)
        results[name] = train(run)
        plan.with_name(f"rank{os.environ['RANK']}.json").write_text(json.dumps(results))
    # A thread of gloo that outlives the interpreter now and then aborts the process.
    job._disconnect()
    assert not any(ranks.messages() or ranks.background_messages() for ranks in joined)


def fork_ranks(plan):
    """Stand in for a launcher, under which each rank would spend seconds on its imports."""
    start = multiprocessing.get_context("fork").Process
    ranks = [
        start(target=train_all, args=[plan], kwargs={"RANK": rank, "LOCAL_RANK": rank})
        for rank in map(str, range(int(os.environ["WORLD_SIZE"])))
    ]
    for rank in ranks:
        rank.start()
    signal.signal(signal.SIGTERM, lambda *_: [rank.kill() for rank in ranks])
    for rank in ranks:
        rank.join()
    sys.exit(any(rank.exitcode for rank in ranks))


if __name__ == "__main__":
    sys.modules["tests.test_engine.worker"] = sys.modules["__main__"]
    Trainer.fit, RowLoader.take = fit_and_measure, take_unless_broken
    Engine.backward, ModelSource.load = backward_unless_full, load_and_measure
    # So that tiny models take the paths of large ones.
    fusing._LEAST_RECOMPUTED = products._LEAST_WEIGHTS = 0
    products._prefers_onednn = lambda: platform.machine() == "x86_64"
    gc.set_threshold(100_000)
    (train_all if "RANK" in os.environ else fork_ranks)(Path(sys.argv[1]))
