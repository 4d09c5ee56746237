"""How a job differs from the run that wrote a folder or a checkpoint."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from reward.functions.path import source_file
from reward.mix import Mix
from trainer.base.secrets import REDACTED, redact
from trainer.config.keys import ACTOR, MODEL, OVERRIDES, ROLLOUT, Flat, flatten, shown
from trainer.config.schema import Config
from trainer.store.checkpoints import Inputs

# Stands for a key, when the training prompts have changed.
ROWS = "rows"
# These say where and how fast a reward runs, and not what it returns.
REWARD_PLACEMENT = re.compile(
    r"reward\.(sources\.[^.]+\.)?(remote\.(?!model$)|num_workers|max_concurrency|timeout|on_failure"
    r"|max_failure_ratio|max_concurrent|max_rpm|max_tpm|estimated_tokens_per_request"
    r"|sandbox_fusion\.(?!memory_limit_mb|run_timeout)"
    r"|reward_model\.(rollout\.(?!response_length)|enable_resource_pool|nnodes|n_gpus_per_node|trust_remote_code))"
)
_EPISODE_LIMITS = re.compile(rf"{ROLLOUT}\.(agent\.(timeout|max_concurrency)|multi_turn\.tool_timeout)")
_PIECES, _PIECE_BYTES = 32, 2**16
_CODE = re.compile(
    rf".*\.custom_reward_function\.path|algorithm\.(adv_estimator_path|filter_groups\.path)"
    rf"|{ACTOR}\.policy_loss\.path|{ROLLOUT}\.agent\.(function|environment)\.path"
    rf"|{ROLLOUT}\.multi_turn\.(function_tool|tool_config)_path|.*\.judge\.rubric_path"
)


@dataclass(frozen=True)
class Change:
    key: str
    description: str
    # False for a file that only moved, a renewed secret, and a reward that runs in another place.
    changes_results: bool = True

    def __str__(self) -> str:
        return f"{self.key}: {self.description}"

    def touches(self, *patterns: str) -> bool:
        """Whether it changes results, and its key matches one of these shell patterns."""
        return self.changes_results and any(fnmatchcase(self.key, pattern) for pattern in patterns)


def by_key(tree: Mapping[str, Any]) -> Flat:
    """A config's values, with each key of a reward source by itself."""
    sources = tree["reward"].get("sources") or {}
    # A run that saved no `override_config` had none.
    flat: Flat = {key: {} for key in OVERRIDES}
    flat |= flatten(tree) | {"reward.sources": sorted(sources)}
    for name, source in sources.items():
        # By itself, so that its free-form sections stay whole and a keyword that comes or goes shows.
        flat |= {f"reward.sources.{name}.{key}": value for key, value in flatten(source).items()}
    return flat


def code_digests(config: Config) -> dict[str, str]:
    """Hash the user's code and rubrics, by the key that names each. Planning reports a missing one."""
    files = {k: source_file(v) for k, v in by_key(config.model_dump()).items() if v and _CODE.fullmatch(k)}
    return {
        k: hashlib.sha256(file.read_bytes()).hexdigest()
        for k, file in files.items()
        if file and file.is_file()
    }


def sample_digest(files: Iterable[Path]) -> str:
    """Hash each file's size and evenly spaced pieces of it, which cover a file of up to 2 MiB."""
    digest = hashlib.sha256()
    for path in filter(Path.is_file, files):
        size = path.stat().st_size
        digest.update(f"{size}:".encode())
        with path.open("rb") as file:
            for piece in range(_PIECES if size > _PIECE_BYTES else 1):
                file.seek(piece * max(0, size - _PIECE_BYTES) // (_PIECES - 1))
                digest.update(file.read(_PIECE_BYTES))
    return digest.hexdigest()


def weights_digest(model: str) -> str:
    """Hash samples of a model's weight files. A hub name has an empty digest."""
    folder = Path(model).expanduser()
    files = sorted([*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")])
    return sample_digest(files) if files else ""


def inputs_of(config: Config, reward: Mix, prompts: str, validation: str) -> Inputs:
    secrets = {key: _salted(value, os.urandom(8).hex()) for key, value in _with_secrets(config).items()}
    return Inputs(
        prompts=prompts,
        validation=validation,
        code=code_digests(config),
        secrets=secrets,
        modules={name: hashlib.sha256(text).hexdigest() for name, text in reward.imported_texts().items()},
        weight_files=weights_digest(config.actor_rollout_ref.model.path),
    )


def find_changes(
    saved: Mapping[str, Any], saved_inputs: Inputs, config: Config, inputs: Inputs
) -> list[Change]:
    """List how a job differs from a saved one. What that one did not record counts as the same."""
    changes = list(_changed_settings(saved, saved_inputs, config, inputs))
    for name, digest in inputs.modules.items():
        if saved_inputs.modules.get(name, digest) != digest:
            changes.append(Change("reward.custom_reward_function.path", f"its module {name} was edited"))
    if saved_inputs.weight_files and inputs.weight_files not in ("", saved_inputs.weight_files):
        # They may hold the same weights. A resume compares those.
        changes.append(Change(f"{MODEL}.path", "its weight files are others", changes_results=False))
    if saved_inputs.prompts and inputs.prompts and saved_inputs.prompts != inputs.prompts:
        changes.append(Change(ROWS, "the training prompts are others"))
    if saved_inputs.validation and inputs.validation and saved_inputs.validation != inputs.validation:
        changes.append(Change("data.val_files", "the validation prompts are others"))
    return changes


def _changed_settings(
    saved: Mapping[str, Any], saved_inputs: Inputs, config: Config, inputs: Inputs
) -> Iterator[Change]:
    before, secrets = by_key(redact(saved)), _with_secrets(config)
    for key, value in by_key(redact(config.model_dump())).items():
        if key not in before or key.startswith("trainer.resume_"):
            continue
        digests = saved_inputs.code.get(key), inputs.code.get(key)
        is_same_code = all(digests) and digests[0] == digests[1]
        if not _is_same(before[key], value):
            changes_results = not (
                is_same_code or _EPISODE_LIMITS.fullmatch(key) or REWARD_PLACEMENT.match(key)
            )
            yield Change(key, f"{shown(before[key])} -> {shown(value)}", changes_results)
        elif all(digests) and not is_same_code:
            yield Change(key, f"{value} was edited")
        elif key in secrets and _is_another_secret(secrets[key], saved_inputs.secrets.get(key)):
            yield Change(key, "another secret", changes_results=False)


def _is_another_secret(value: Any, saved_digest: str | None) -> bool:
    return saved_digest is not None and _salted(value, saved_digest.partition(":")[0]) != saved_digest


def _is_same(saved: Any, value: Any) -> bool:
    """A saved config hides whatever its version took for a secret."""
    if isinstance(saved, dict) and isinstance(value, dict):
        return saved.keys() == value.keys() and all(_is_same(saved[name], value[name]) for name in saved)
    return saved in (value, REDACTED)


def _with_secrets(config: Config) -> Flat:
    public = by_key(redact(tree := config.model_dump()))
    return {key: value for key, value in by_key(tree).items() if value != public.get(key)}


def _salted(value: Any, salt: str) -> str:
    """Hash a secret slowly, since a password may be short."""
    text = json.dumps(value, sort_keys=True, default=str).encode()
    return f"{salt}:{hashlib.scrypt(text, salt=salt.encode(), n=2**14, r=8, p=1, dklen=16).hex()}"
