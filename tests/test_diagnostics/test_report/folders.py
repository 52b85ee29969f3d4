"""Run folders made without training, in the format of docs/runs.md."""

import json
import re

import yaml

from thinkrl.diagnostics.report.page import write_report

MARKUP = '</script></title><!--<script><img src=x onerror="alert(1)">&amp; $script'
HOSTILE = MARKUP + " \x00\x1b\u202e\ud800 \u00e9\U0001f600"
HOSTILE_AS_SHOWN = MARKUP + " \\u0000\\u001b\\u202e\\ud800 \u00e9\U0001f600"


def write_run(folder, metrics=(), samples=(), eval_samples=(), **sections):
    folder.mkdir(parents=True)
    config = {
        "algorithm": {"name": "grpo", "learning_rate": 1e-6},
        "rewards": [{"name": "math"}],
        "train": {"steps": 4},
        "library_versions": {},
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config | sections, sort_keys=False))
    for name, lines in (("metrics", metrics), ("samples", samples), ("eval_samples", eval_samples)):
        if lines:
            with (folder / f"{name}.jsonl").open("w") as file:
                file.writelines(json.dumps(line) + "\n" for line in lines)
    return folder


def sample(step, group=0, reward=1.0, **fields):
    text = {"prompt": f"question {group}", "completion": f"answer at {step}"}
    scores = {"reward": reward, "status": "finished", "rewards": {"math": reward}}
    return {"step": step, "group": group} | text | scores | fields


def evaluated_run(folder, before, after, **sections):
    """Four steps between two evaluations, which give their rows these rewards."""
    times = {"time/sample": 5, "time/reward": 1, "time/update": 3, "time/step": 10}
    metrics = [{"step": 0}]
    metrics += [{"step": step, "reward/mean": step / 10, **times} for step in range(1, 5)]
    evaluations = []
    for step, rewards in ((0, before), (4, after)):
        scored = [reward for reward in rewards if reward is not None]
        metrics[step] |= {"eval/reward": sum(scored) / len(scored), "time/eval": 5}
        evaluations += [sample(step, row, reward) for row, reward in enumerate(rewards)]
    samples = [sample(s, g, float(i)) for s in range(1, 5) for g in range(2) for i in range(2)]
    return write_run(folder, metrics, samples, evaluations, **sections)


def hostile_run(folder, text):
    """A run that has `text` in every place where a user or a model can put any."""
    call = {"type": "function", "function": {"name": text, "arguments": {"code": "1+1"}}}
    turns = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": text, "content": text},
        {"role": "assistant", "content": "done"},
    ]
    prompt = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}]
    named = {"rewards": {text: None, "__proto__": 2}, "outcomes": {text: text}, "prompt": prompt}
    samples = [
        sample(3, 0, None, status="failed", failures={text: text}, completion=text, **named),
        sample(3, 0, float("nan"), status=text, turns=turns, notes={text: text}, **named),
        sample(3, 1, 0.5, status="truncated", prompt=text, completion=""),
    ]
    losses = {1: 1.0, 2: float("nan"), 3: float("inf")}
    metrics = [
        {"step": step, "loss": loss, text: step, "__proto__": 7, f"reward/{text}/failures": 30}
        for step, loss in losses.items()
    ]
    return write_run(folder, metrics, samples, model={"name": text, text: [text]})


def data_of(page):
    block = re.search(r'<script type="application/json" id="data">(.*?)</script>', page.read_text())
    return json.loads(block[1])["runs"]


def report_on(*runs):
    out = runs[0] / "report.html"
    write_report(runs, out)
    return data_of(out)


def curve(run, name):
    (found,) = [each for each in run["curves"] if each["name"] == name]
    return found
