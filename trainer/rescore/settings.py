"""Read a training run's keys for rescoring, which has neither rows nor a policy."""

from collections.abc import Collection

from omegaconf import DictConfig, OmegaConf

from trainer.config.keys import MODEL, defaults, flatten, flatten_config, is_under, nest
from trainer.config.load import Loaded, load
from trainer.config.schema import Config
from trainer.config.unused import unused_keys

_ADVANTAGES = (
    "adv_estimator adv_estimator_path adv_estimator_kwargs adv_epsilon norm_adv_by_std_in_grpo gamma lam "
    "use_kl_in_reward mask_truncated_responses gdpo_reward_keys gdpo_reward_weights"
)
_READ = (
    *("reward", "data.max_response_length", "trainer.device", "trainer.seed"),
    *(f"algorithm.{name}" for name in _ADVANTAGES.split()),
)
# A run saves what it chose for `auto`, also for a model that it does not have.
_CHOSEN_BY_A_RUN = ".reward_model.rollout.dtype"
_STAND_INS = {"trainer.val_only": True, "data.val_files": "dumps", f"{MODEL}.path": "none"}
_NO_ROWS = {"data.val_fraction": None}


def is_read(key: str) -> bool:
    return any(is_under(key, section) for section in _READ)


def load_settings(composed: DictConfig, typed_keys: Collection[str]) -> Loaded:
    given = flatten_config(composed, resolve=False)
    stand_ins = {key: value for key, value in _STAND_INS.items() if not given.get(key)}
    return load(
        OmegaConf.create(nest(given | stand_ins | _NO_ROWS)),
        typed_keys,
        lambda config: _unused(config, typed_keys),
    )


def _unused(config: Config, typed_keys: Collection[str]) -> dict[str, str]:
    """Return the unused keys, with reasons. A config file may be a whole run's, so most of its keys pass."""
    unread = [key for key in defaults() if key in typed_keys and not is_read(key)]
    unused, named = unused_keys(config), flatten(config.reward.model_dump()["sources"], "reward.sources.")
    reasons = {
        key: reason
        for key in (*filter(is_read, defaults()), *named)
        if (key in typed_keys or not key.endswith(_CHOSEN_BY_A_RUN))
        and (reason := next((unused[name] for name in unused if is_under(key, name)), None))
    }
    return reasons | dict.fromkeys(unread, "rescoring reads only the keys of the reward and the advantages")
