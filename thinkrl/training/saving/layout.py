"""The names in a run folder. Reading one needs no torch, so this imports nothing."""

CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
SAMPLES = "samples.jsonl"
EVAL_SAMPLES = "eval_samples.jsonl"
LOGS = (METRICS, SAMPLES, EVAL_SAMPLES)
SPLIT = "split.json"
CHECKPOINTS = "checkpoints"
MODEL = "model"
"""It is there only while the run is finished."""
REPORT = "report.html"
TEMPLATE = "chat_template.jinja"
