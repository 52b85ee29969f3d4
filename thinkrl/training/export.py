"""`thinkrl.export`: from a run, or one of its checkpoints, to a plain transformers model."""

import shutil
from pathlib import Path

import torch

from thinkrl.config.files import read_config
from thinkrl.config.run_layout import CHECKPOINTS, CONFIG, MODEL, TEMPLATE
from thinkrl.config.runs import is_run, model_folder
from thinkrl.data.chat.supplied import note_supplied
from thinkrl.engine.migration import migrate_state
from thinkrl.models.compatibility import open_paired
from thinkrl.peft.export import ExportCheck, check_destination, export
from thinkrl.training.building import load_policy
from thinkrl.training.compatibility import asked_by_run
from thinkrl.training.fingerprints.inputs import check_model
from thinkrl.training.saving.checkpoint_files import DAMAGE, STATE_FILE, load_checkpoint
from thinkrl.training.saving.checkpoints import Checkpoints
from thinkrl.training.saving.resuming import with_saved_adapter
from thinkrl.training.saving.shutdown import save_output
from thinkrl.training.schema import Config
from thinkrl.utils.errors import InputError, first_line
from thinkrl.utils.files import explaining_writes
from thinkrl.utils.logging import logger
from thinkrl.utils.output import claim_output


def export_run(run: Path, out: Path, *, trust_remote_code: bool = False) -> ExportCheck:
    """Export a run's model, or else the policy in a checkpoint, by way of a scratch folder."""
    if run.is_dir() and is_run(run):
        run = _newest_weights(run)
    if not (run / STATE_FILE).is_file():
        if run.parent.name == CHECKPOINTS and run.is_dir():
            raise InputError(f"{run} lacks its {STATE_FILE}. Name another checkpoint.")
        return export(run, out, trust_remote_code=trust_remote_code)
    check_destination(out)
    target = out.resolve()
    # With a fixed name, the next call clears away what a killed one has left.
    scratch = target.with_name(f".{target.name}.checkpoint")
    with claim_output(target):
        try:
            _save_policy_of(run, scratch, out, trust_remote_code)
            return export(scratch, out, trust_remote_code=trust_remote_code)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _newest_weights(run: Path) -> Path:
    if (run / MODEL).is_dir():
        return model_folder(run)
    latest = Checkpoints(run / CHECKPOINTS, keep=1).find_latest()
    if latest is None:
        raise InputError(f"{run} has no model yet. Finish it with: thinkrl train --resume")
    logger.info(f"{run} has not finished, so {latest.name} is exported.")
    return latest


def _save_policy_of(checkpoint: Path, folder: Path, out: Path, trust_remote_code: bool) -> None:
    stored = checkpoint.resolve().parents[1] / CONFIG
    if not stored.is_file():
        raise InputError(f"A checkpoint needs its run's config, but there is no {stored}.")
    plain = {"device": "cpu", "dtype": "float32", "compile": False}
    values = read_config(stored)
    values["model"] |= {**plain, "trust_remote_code": trust_remote_code}
    config = with_saved_adapter(Config.from_mapping(values), stored.parent)
    try:
        state = load_checkpoint(checkpoint)["algorithm"]["engine"]
    except DAMAGE as error:
        raise InputError(f"{checkpoint} is damaged ({first_line(error)}). Name another.") from error
    model = open_paired(config.model, asked_by_run(config, "single"))
    if (template := stored.with_name(TEMPLATE)).is_file():
        note_supplied(model.tokenizer, template.read_text(encoding="utf-8"))
    policy = load_policy(config, model)
    check_model(stored.parent, model)
    config.algorithm.extend_policy(policy)
    saved = migrate_state(state, {"policy": policy})["weights"]
    weights = {name: w for name, w in policy.named_parameters(prefix="policy") if w.requires_grad}
    # Weights that an algorithm has added to its policy must not be left out unnoticed.
    for name in sorted({*weights, *(name for name in saved if name.startswith("policy."))}):
        if name not in saved or name not in weights or saved[name].shape != weights[name].shape:
            raise InputError(f"{checkpoint} does not fit {config.model.name}: {name} differs.")
        with torch.no_grad():
            weights[name].copy_(saved[name])
    with explaining_writes(out):
        save_output(policy, folder, config, model)
