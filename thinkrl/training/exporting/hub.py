"""Pushing an export to the Hugging Face hub."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi, get_token
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from thinkrl.utils.errors import InputError, ThinkRLError, first_line
from thinkrl.utils.secrets import remember_keys


def check_repository(repo_id: str, *, public: bool) -> None:
    """Refuse, before any work is done, a push that would fail or would publish unasked."""
    if (token := get_token()) is None:
        raise InputError("--push needs a token that may write. Run hf auth login, or set HF_TOKEN.")
    remember_keys(token)
    with _explaining("Nothing was exported."):
        validate_repo_id(repo_id)
        api = HfApi()
        user = api.whoami()["name"]
        repo_id = repo_id if "/" in repo_id else f"{user}/{repo_id}"
        is_open = api.repo_exists(repo_id) and not api.repo_info(repo_id).private
    if is_open and not public:
        raise InputError(f"--push: {repo_id} exists, and is public. Add --public, or name another.")


def push(folder: Path, repo_id: str, *, public: bool) -> str:
    """Upload a folder as one commit, and return the repository's address."""
    again = shlex.join(["hf", "upload", repo_id, str(folder), *["--private"] * (not public)])
    with _explaining(f"The export is whole in {folder}. To try again, run: {again}"):
        api = HfApi()
        url = api.create_repo(repo_id, private=not public, exist_ok=True)
        api.upload_folder(
            repo_id=url.repo_id,
            folder_path=folder,
            commit_message="Upload a model trained with ThinkRL",
            # The shards or the adapter of an earlier push would be loaded in place of these.
            delete_patterns=["model*.safetensors*", "adapter_config.json", "adapter_model.*"],
        )
    return str(url)


@contextmanager
def _explaining(outcome: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        reason = getattr(error, "server_message", None) or first_line(error)
        raise ThinkRLError(f"--push failed: {reason.rstrip('.')}. {outcome}") from error
