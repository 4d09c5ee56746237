"""The `distillation` keys that conflict, and the keys that distillation leaves without effect."""

from collections import Counter
from collections.abc import Callable, Iterator

from trainer.algorithms.distillation import EXACT_MODES
from trainer.config.distillation_schema import LISTED_TEACHER, LOSS, TEACHERS, Distillation
from trainer.config.keys import ACTOR, REF
from trainer.config.schema import Config


def distillation_conflicts(config: Config) -> Iterator[str]:
    keys, loss = config.distillation, config.distillation.distillation_loss
    if not keys.enabled:
        return
    for section, teacher in keys.teachers.items():
        if not teacher.model_path:
            yield f"distillation.enabled=true needs a model for each teacher. Set {section}.model_path."
        if len(keys.teachers) > 1 and not teacher.key:
            yield f"Each teacher needs its rows. Set {section}.key to a value of {keys.teacher_key}."
    for key, count in Counter(teacher.key for teacher in keys.teachers.values()).items():
        if key and count > 1:
            yield f"{count} entries of {TEACHERS} have key={key}, and a row has one teacher. Change a key."
    mode = f"{LOSS}.loss_mode={loss.loss_mode}"
    if loss.loss_mode in ("k1", "kl") and not loss.use_policy_gradient:
        yield (
            f"The gradient of {mode} does not depend on the teacher. Set {LOSS}.use_policy_gradient=true, "
            "or choose reverse_kl or k3."
        )
    if loss.loss_mode in EXACT_MODES and loss.use_policy_gradient:
        yield (
            f"{mode} does not depend on the sampled token, so as an advantage it teaches nothing. Set "
            f"{LOSS}.use_policy_gradient=false, or choose k1."
        )
    if keys.has_pool and not keys.device_shares():
        yield (
            f"The teachers cannot divide the {keys.nnodes} x {keys.n_gpus_per_node} devices of "
            "distillation.nnodes and distillation.n_gpus_per_node. Each takes its num_replicas times its "
            "inference.tensor_model_parallel_size, and they must take all. Set those so, or set "
            "distillation.nnodes=0 to share the training devices."
        )


def distillation_warnings(config: Config) -> Iterator[str]:
    loss = config.distillation.distillation_loss
    if config.distillation.enabled and loss.use_policy_gradient and loss.loss_mode not in ("k1", "kl"):
        yield (
            f"With {LOSS}.use_policy_gradient=true, only loss_mode=k1 follows the gradient of the KL, and "
            f"{loss.loss_mode} does not. Choose k1, or turn the policy gradient off."
        )


def mark_unused_in_distillation(config: Config, mark: Callable[[object, str, str, str], None]) -> None:
    """For `trainer.config.unused`, which explains `mark`."""
    keys, loss = config.distillation, config.distillation.distillation_loss
    if not keys.enabled:
        others = " ".join(name for name in Distillation.model_fields if name != "enabled")
        mark(True, "distillation.enabled is off", "distillation", others)
        return
    is_alone = len(keys.teachers) == 1
    mark(LISTED_TEACHER not in keys.teachers, "the named teachers replace it", TEACHERS, "teacher_model")
    mark(is_alone, "one teacher has all rows", "distillation", "teacher_key")
    beside = "the teachers share the training devices (distillation.nnodes=0)"
    mark(not keys.has_pool, beside, "distillation", "n_gpus_per_node")
    for section, teacher in keys.teachers.items():
        factors = "inference.data_parallel_size inference.pipeline_model_parallel_size"
        mark(is_alone, "one teacher has all rows", section, "key")
        mark(not teacher.inference.devices_per_replica, "the devices decide a copy's size", section, factors)
        mark(
            not keys.has_pool, beside, section, f"num_replicas inference.tensor_model_parallel_size {factors}"
        )
    on_host = keys.fsdp_config.offload_policy
    mark(on_host, "offload_policy already keeps all on the host", "distillation.fsdp_config", "param_offload")

    is_top_k = loss.loss_mode == "forward_kl_topk"
    mark(not is_top_k, "only forward_kl_topk reads it", LOSS, "topk log_prob_min_clamp")
    mark(None not in (loss.clip_ratio_low, loss.clip_ratio_high), "both sides are set", LOSS, "clip_ratio")
    sides = "clip_ratio clip_ratio_low clip_ratio_high"
    mark(config.ratio_is_always_one, "the ratio is always 1 with one update a step", LOSS, sides)
    mark(not loss.use_policy_gradient, "use_policy_gradient is off", LOSS, f"policy_loss_mode {sides}")
    if loss.use_task_rewards:
        return
    reason = "the teacher's loss is the whole loss"
    mark(True, reason, LOSS, "distillation_loss_coef")
    mark(True, reason, ACTOR, f"policy_loss {sides} clip_ratio_c tau_pos tau_neg")
    mark(True, reason, ACTOR, "entropy_coeff use_kl_loss kl_loss_coef kl_loss_type")
    mark(True, reason, REF, " ".join(type(config.actor_rollout_ref.ref).model_fields))
    mark(True, reason, "critic", " ".join(type(config.critic).model_fields))
    mark(True, reason, "trainer", "critic_warmup")
    applying = ("mask_truncated_responses", "rollout_correction", "filter_groups")
    unread = (name for name in type(config.algorithm).model_fields if name not in applying)
    mark(True, reason, "algorithm", " ".join(unread))
    section = "algorithm.rollout_correction"
    weights = "rollout_is rollout_is_threshold rollout_is_batch_normalize"
    mark(True, reason, section, "loss_type")
    bypass = config.algorithm.rollout_correction.bypass_mode
    mark(bypass, "the teacher's loss has no importance weights in bypass mode", section, weights)
    mark(not loss.use_policy_gradient, "the direct loss has no importance weights", section, weights)
