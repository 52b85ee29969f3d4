"""Sample a job's completions with vLLM alone. Usage: sample_vllm.py JOB.json RESULT.json."""

import statistics
import sys
import time

import vllm
from workloads import Job, write_result


def main(job_path: str, result_path: str) -> None:
    """Time each step's sampling, with log-probs, as a trainer needs them."""
    job = Job.load(job_path)
    on_cpu = {"dtype": "float32", "enforce_eager": True}
    options = on_cpu if job.device == "cpu" else {"dtype": "bfloat16"}
    engine = vllm.LLM(job.model, max_model_len=8192, enable_prefix_caching=True, **options)
    params = vllm.SamplingParams(
        n=job.samples_per_prompt, max_tokens=job.max_new_tokens, logprobs=0, detokenize=False
    )
    steps = []
    for step in range(job.steps):
        rows = job.rows[step * job.rows_per_step :][: job.rows_per_step]
        # In training, new weights invalidate the prefix cache at every step.
        engine.reset_prefix_cache()
        start = time.perf_counter()
        groups = engine.chat([row["prompt"] for row in rows], params, use_tqdm=False)
        seconds = time.perf_counter() - start
        length = statistics.mean(len(a.token_ids) for group in groups for a in group.outputs)
        steps.append({"seconds": seconds, "sampling": seconds, "length": length})
    # No peak: vLLM reserves a fixed share of the memory, in another process.
    write_result(result_path, f"vLLM {vllm.__version__}", steps)


if __name__ == "__main__":
    main(*sys.argv[1:])
