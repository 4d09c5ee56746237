"""Read a training run's keys for an evaluation, and put those that it has no use for out of the way."""

import math
from collections.abc import Collection

from omegaconf import DictConfig, OmegaConf

from trainer.base.errors import UserError
from trainer.config.keys import ACTOR, MODEL, REF, ROLLOUT, Flat, defaults, flatten_config, is_under, nest
from trainer.config.load import Loaded, load
from trainer.config.schema import Config
from trainer.config.unused import unused_keys

_USAGE = f"""\
An evaluation needs at least:
  data.val_files=FILE                   prompts: a file, a folder or a hub name
  {MODEL}.path=MODEL    a hub name, a model or adapter folder, or a global_step_N checkpoint
or, in place of the model:
  eval.endpoint.url=URL                 an OpenAI-compatible server"""


def _keys(section: str, names: str = "", *, but: str = "") -> list[str]:
    """The keys under some names in a section, by default under all. Names are parted by spaces."""

    def is_named(key: str, names: str) -> bool:
        return any(is_under(key, f"{section}.{name}") for name in names.split())

    inside = (key for key in defaults() if is_under(key, section))
    return [key for key in inside if (not names or is_named(key, names)) and not is_named(key, but)]


_REWARD_ENGINE = "reward.reward_model.rollout"
_FOR_TRAINING = [
    *_keys("data", "train_files train_batch_size gen_batch_size train_max_samples"),
    *_keys(
        MODEL,
        "enable_gradient_checkpointing lora_rank lora_alpha target_modules exclude_modules "
        "freeze_vision_tower",
    ),
    *_keys(ACTOR, but="fsdp_config"),
    *_keys(f"{ACTOR}.fsdp_config", "optimizer_offload ulysses_sequence_parallel_size"),
    *_keys(ROLLOUT, "n temperature top_p top_k min_p oversample_ratio partial_rollout max_staleness"),
    f"{ROLLOUT}.scheduling",
    *(key for key in _keys(ROLLOUT) if ".log_prob_" in key),
    *(key for section in (REF, "critic", "algorithm", "distillation") for key in _keys(section)),
    *_keys(
        "trainer",
        "logger total_epochs total_training_steps critic_warmup val_before_train test_freq "
        "log_train_generations rollout_data_dir validation_data_dir save_freq max_actor_ckpt_to_keep "
        "resume_mode resume_from_path save_final_model save_interval_minutes",
    ),
]
# The weights on a run's rollout server must stay the run's.
_FOR_SEPARATE_ENGINES = [
    "actor_rollout_ref.hybrid_engine",
    *_keys(ROLLOUT, "nnodes n_gpus_per_node server_url"),
]
_FOR_A_LOCAL_MODEL = [
    *_keys("data", "max_prompt_length filter_overlong_prompts truncation cache_dir mm_processor_kwargs"),
    "data.skip_prompt_checks",
    *_keys(
        "actor_rollout_ref",
        but="rollout.val_kwargs rollout.ignore_eos rollout.stop rollout.stop_token_ids rollout.agent "
        "rollout.multi_turn",
    ),
    *_keys("trainer", "nnodes n_gpus_per_node ray_wait_register_center_timeout overlap_stages"),
    *_keys("ray_kwargs"),
    "eval.base_model",
]


def load_settings(composed: DictConfig, typed_keys: Collection[str]) -> Loaded:
    """The config as the user gave it, with warnings about the keys that an evaluation does not read."""
    given, path = flatten_config(composed, resolve=False), f"{MODEL}.path"
    has_rows = given.get("data.val_files") or given.get("data.val_fraction")
    if not has_rows or not (given.get(path) or given.get("eval.endpoint.url")):
        raise UserError(f"Rows and a model must be set.\n{_USAGE}")
    stand_ins = {"trainer.val_only": True} | ({} if given.get(path) else {path: "endpoint"})

    def unused(config: Config) -> dict[str, str]:
        usual = {key: reason for key, reason in unused_keys(config).items() if key != "eval"}
        unread = _unread(config)
        reasons = unread | {key: reason for key, reason in usual.items() if key not in unread}
        if f"{_REWARD_ENGINE}.dtype" not in typed_keys and (reason := reasons.pop(_REWARD_ENGINE, None)):
            # A run saves what it chose for `auto`, also for a model that it does not have.
            reasons |= dict.fromkeys(_keys(_REWARD_ENGINE, but="dtype"), reason)
        # A config file may well be a whole run's, with all that training reads.
        expected = {key for key in _FOR_TRAINING if not any(is_under(key, typed) for typed in typed_keys)}
        return {key: reason for key, reason in reasons.items() if key not in {*stand_ins, *expected}}

    return load(OmegaConf.create(nest(given | stand_ins)), typed_keys, unused)


def _unread(config: Config) -> dict[str, str]:
    """Each key with the reason."""
    if config.eval.endpoint.url:
        unread = dict.fromkeys(_FOR_A_LOCAL_MODEL, "the endpoint runs the model")
    else:
        unread = dict.fromkeys(_keys("eval.endpoint"), "eval.endpoint.url is not set")
        unread |= dict.fromkeys(_FOR_SEPARATE_ENGINES, "an evaluation generates on the training devices")
    if config.eval.output_dir:
        unread["trainer.default_local_dir"] = "eval.output_dir is set"
    unread |= dict.fromkeys(_FOR_TRAINING, "nothing is trained")
    if config.data.val_fraction:
        del unread["data.train_files"]
    return unread


def without_unread_keys(config: Config) -> Config:
    # The path has no default.
    values: Flat = {key: defaults()[key] for key in _unread(config) if key != f"{MODEL}.path"}
    rollout, trainer = config.actor_rollout_ref.rollout, config.trainer
    if rollout.server_url:
        values |= {f"{ROLLOUT}.name": "auto", f"{ROLLOUT}.tensor_model_parallel_size": 1}
    elif config.has_rollout_pool and trainer.n_gpus_per_node:
        # The size was chosen for other devices.
        size = math.gcd(rollout.tensor_model_parallel_size, trainer.nnodes * trainer.n_gpus_per_node)
        values[f"{ROLLOUT}.tensor_model_parallel_size"] = size
    return config.replace(values | {"trainer.logger": []})
