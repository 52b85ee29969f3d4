import inspect
import sys
import traceback

import thinkrl
from thinkrl.sampling import LocalSampler
from thinkrl.training.trainer import Trainer


def test_a_grpo_step_syncs_once_and_samples_at_most_six_calls_below_the_loop(config):
    sample, sync = (inspect.unwrap(f) for f in (LocalSampler.sample, LocalSampler.sync_weights))
    stacks, versions = [], []

    def watch(frame, event, _):
        if event == "call" and frame.f_code is sample.__code__:
            codes = [caller.f_code for caller, _ in traceback.walk_stack(frame)]
            stacks.append([code.co_qualname for code in codes[: codes.index(Trainer.fit.__code__)]])
        elif event == "call" and frame.f_code is sync.__code__:
            versions.append(frame.f_locals["version"])

    earlier = sys.getprofile()
    sys.setprofile(watch)
    try:
        thinkrl.train(config, {"train.steps": 2, "data.eval": None}, progress=False)
    finally:
        sys.setprofile(earlier)

    assert versions == [0, 1]
    assert len(stacks) == 2
    assert max(map(len, stacks)) <= 6, stacks
