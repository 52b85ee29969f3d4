"""Callbacks, early stopping and trackers."""

import pytest
import transformers

import thinkrl
from tests import tiny
from thinkrl import InputError
from thinkrl.config.train import EarlyStoppingConfig
from thinkrl.training.early_stopping import EarlyStopping


class Recorder(thinkrl.Callback):
    def __init__(self, stops_at=None):
        self.events, self.stops_at, self.num_episodes = [], stops_at, 0

    def on_start(self, run):
        self.events.append(("start", run.step))

    def on_episodes(self, run, groups):
        self.num_episodes += sum(map(len, groups))

    def on_step(self, run, metrics):
        self.events.append(("step", run.step))
        run.log({"episodes": self.num_episodes, "twice": 2 * metrics["reward/mean"]})
        if run.step == self.stops_at:
            run.stop()

    def on_evaluation(self, run, metrics, episodes):
        self.events.append(("evaluation", run.step))

    def on_save(self, run, checkpoint):
        assert (checkpoint / "checksums.json").is_file()
        self.events.append(("save", run.step))

    def on_end(self, run):
        assert (run.output_dir / "model/config.json").is_file()
        self.events.append(("end", run.step))

    def state_dict(self):
        return self.num_episodes

    def load_state_dict(self, state):
        self.num_episodes = state


def test_a_callback_sees_the_run_logs_and_ends_it_with_its_model(config):
    result = thinkrl.train(config, callbacks=[recorder := Recorder(stops_at=3)])
    assert recorder.events == [
        *[("start", 0), ("evaluation", 0), ("step", 1), ("step", 2), ("save", 2)],
        *[("step", 3), ("evaluation", 3), ("save", 3), ("end", 3)],
    ]
    assert [line["episodes"] for line in result.metrics[1:]] == [12, 24, 36]
    assert result.metrics[-1]["twice"] == 2 * result.metrics[-1]["reward/mean"]
    assert result.eval_after["eval/reward"] is not None


def test_a_callback_by_import_path_resumes_with_its_state(config, cli):
    config["callbacks"] = [{"name": f"{__name__}:Recorder", "stops_at": 2}]
    run = thinkrl.train(config).output_dir
    assert cli("train", "--resume", run)[0] == 0
    assert [line.get("episodes") for line in tiny.read_jsonl(run / "metrics.jsonl")[1:]] == [
        *(12, 24, 36, 48)
    ]


def test_a_callback_object_must_be_passed_again(config, cli):
    run = thinkrl.train(config, callbacks=[Recorder(stops_at=2)]).output_dir
    status, _, errors = cli("train", "--resume", run)
    assert status == 2
    assert "Recorder" in errors
    assert thinkrl.train(resume=run, callbacks=[Recorder()]).metrics[-1]["episodes"] == 48


def test_a_failing_callback_loses_no_step(config, tmp_path):
    with pytest.raises(InputError, match="failed in on_step, with ZeroDivisionError"):
        thinkrl.train(config, callbacks=[lambda run, metrics: 1 / (run.step - 3)])
    whole = thinkrl.train(config, {"train.output_dir": tmp_path / "whole"})
    assert (tmp_path / "run/checkpoints/step-000003").is_dir()
    resumed = thinkrl.train(config, resume=True)
    assert tiny.without_times(resumed.metrics) == tiny.without_times(whole.metrics)


def test_a_state_that_is_not_json_costs_no_checkpoint(config, caplog):
    (recorder := Recorder()).state_dict = lambda: {1}
    assert thinkrl.train(config, callbacks=[recorder]).model_dir.is_dir()
    assert ("save", 4) in recorder.events
    assert "Recorder 1 is not saved" in caplog.text


def test_a_callback_for_transformers_gets_trls_names_and_controls_the_run(config):
    class Theirs(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs=None, **_):
            if "reward" in logs:
                logs["per_step"] = logs["reward"] / state.global_step

        def on_step_end(self, args, state, control, **_):
            control.should_evaluate = state.global_step == 1
            control.should_training_stop = state.global_step == args.max_steps - 2

    _, first, last = thinkrl.train(config, callbacks=[Theirs()]).metrics
    assert "eval/reward" in first
    assert last["per_step"] == last["reward/mean"] / 2


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (type("Typo", (thinkrl.Callback,), {"on_step_end": print})(), "no run calls its on_step_e"),
        (object(), "Subclass thinkrl.Callback"),
        (transformers.EarlyStoppingCallback(), "train.early_stopping"),
    ],
)
def test_a_callback_that_would_not_work_is_refused(callback, message, config, no_model_loading):
    with pytest.raises(InputError, match=message):
        thinkrl.train(config, callbacks=[callback])


@pytest.mark.parametrize(
    ("settings", "name", "values"),
    [
        ({"patience": 2}, "eval/reward", [0, 1, 1, 2, 2, 1.5]),
        ({"patience": 2}, "eval/loss", [3, 2, float("nan"), 2]),
        ({"patience": 3, "min_delta": 1}, "eval/reward", [0, 0.6, 1.2, 1.8, 2, 2.2]),
        ({"patience": 1, "metric": "eval/length", "mode": "min"}, "eval/length", [5, 4, 6]),
    ],
)
def test_patience_runs_out_at_the_last_of_these_values(settings, name, values):
    stopping, are_due = EarlyStopping(EarlyStoppingConfig(**settings)), []
    for step, value in enumerate(values):
        stopping.add(step, {name: value})
        are_due.append(stopping.is_due)
    assert are_due == [False] * (len(values) - 1) + [True]


def test_early_stopping_counts_across_a_resume_and_writes_the_model(config):
    config["algorithm"]["learning_rate"] = 0
    config["train"] |= {"steps": 2, "eval_every": 1, "early_stopping": 3}
    thinkrl.train(config)
    result = thinkrl.train(config, {"train.steps": 9}, resume=True)
    assert result.metrics[-1]["step"] == 3
    assert (result.model_dir / "config.json").is_file()
    longer = {"train.steps": 9, "train.early_stopping.patience": 5}
    assert thinkrl.train(config, longer, resume=True).metrics[-1]["step"] == 5


def test_an_unknown_metric_is_named_before_the_first_step(config):
    with pytest.raises(InputError, match="Did you mean 'eval/reward'"):
        thinkrl.train(config, {"train.early_stopping.metric": "eval_reward"})


def test_a_users_tracker_gets_what_is_logged(config):
    class Lines(list):
        def log(self, step, metrics):
            self.append({"step": step, **metrics})

    result = thinkrl.train(config, {"train.trackers": [lines := Lines()]})
    assert [line.get("reward/mean") for line in lines] == [
        line.get("reward/mean") for line in result.metrics
    ]


def test_mlflow_holds_one_run_across_a_resume(config, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    config["train"] |= {"trackers": "mlflow", "steps": 2}
    thinkrl.train(config)
    result = thinkrl.train(config, {"train.steps": 3}, resume=True)

    import mlflow

    client = mlflow.MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("thinkrl").experiment_id])
    history = client.get_metric_history(run.info.run_id, "reward/mean")
    assert [m.value for m in history] == [line["reward/mean"] for line in result.metrics[1:]]
    assert (run.info.status, run.data.params["algorithm.name"]) == ("FINISHED", "grpo")
