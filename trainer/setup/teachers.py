"""Check a run's teachers against the policy and the rows, and decide where and how they run."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from transformers import PretrainedConfig, PreTrainedTokenizerBase

from reward.errors import quote
from trainer.algorithms.distillation import EXACT_MODES, Distillation
from trainer.algorithms.policy_losses import Clipping
from trainer.base.errors import UserError
from trainer.config.distillation_schema import LOSS
from trainer.config.schema import Config
from trainer.data.prompts import Prompt, Prompts
from trainer.loop.settings import TeacherChoice
from trainer.setup import model_checks
from trainer.setup.machine import from_anywhere
from workers.model.families import reads_images
from workers.model.files.loading import SavedModel, load_config, load_tokenizer
from workers.model.images import Pixels
from workers.model.sharing import unpacked_reason_for
from workers.packing import TokenBudget
from workers.settings import ImageSettings, RoleSpec, Sharding, TeacherReading, TeacherSpec, WorkerSettings

# verl's, which no key of the distillation loss changes.
_DUAL_CLIP = 3.0


@dataclass(frozen=True)
class CheckedTeacher:
    section: str
    path: str
    trust_remote_code: bool
    saved: SavedModel

    @property
    def config(self) -> PretrainedConfig:
        return self.saved.config

    def __str__(self) -> str:
        return f"{self.section}.model_path={self.path}"


def distillation_of(config: Config) -> Distillation | None:
    keys = config.distillation.distillation_loss
    low, high = (keys.clip_ratio if s is None else s for s in (keys.clip_ratio_low, keys.clip_ratio_high))
    loss = Distillation(
        keys.loss_mode,
        keys.distillation_loss_coef if keys.use_task_rewards else None,
        keys.loss_max_clamp,
        keys.log_prob_min_clamp,
        Clipping(low, high, _DUAL_CLIP) if keys.use_policy_gradient else None,
    )
    return loss if config.distillation.enabled else None


def teacher_choice(config: Config) -> TeacherChoice | None:
    keys = [str(teacher.key) for teacher in config.distillation.teachers.values()]
    return TeacherChoice(config.distillation.teacher_key, keys) if keys else None


def check_teacher(
    config: Config, section: str, policy: PretrainedConfig, tokenizer: PreTrainedTokenizerBase
) -> CheckedTeacher:
    """Check a teacher by its config and its tokenizer, which is all that a layout needs."""
    keys, key = config.distillation.teachers[section], f"{section}.model_path"
    path, trusted = str(keys.model_path), keys.trust_remote_code
    trusted = config.actor_rollout_ref.model.trust_remote_code if trusted is None else trusted
    model_checks.check_kind(path, load_config(path, trusted), key)
    saved = SavedModel(path, trusted)
    model_checks.check_has_head(saved, key)
    teacher = CheckedTeacher(section, path, trusted, saved)

    _require_same_tokens(teacher, tokenizer.get_vocab(), load_tokenizer(path, trusted).get_vocab())
    # Rows past the tokenizer's last token are padding, of which a family's sizes have different amounts.
    known, needed = _rows(saved.config), min(_rows(policy), len(tokenizer))
    if known < needed:
        raise UserError(f"{teacher} knows only {known} tokens, and the policy has {needed}. Give another.")
    loss = config.distillation.distillation_loss
    if loss.loss_mode == "forward_kl_topk" and loss.topk > needed:
        raise UserError(f"{LOSS}.topk={loss.topk} is more than the {needed} tokens that there are. Lower it.")
    if loss.loss_mode in EXACT_MODES and (reason := unpacked_reason_for(saved.config)):
        raise UserError(
            f"{LOSS}.loss_mode={loss.loss_mode} runs the teacher's head apart from its layers, which is not "
            f"known to work for {teacher}, as {reason}. Choose forward_kl_topk, k3 or k1."
        )
    return teacher


def check_weights(teacher: CheckedTeacher) -> list[str]:
    return model_checks.check_weights(teacher.saved, f"{teacher.section}.model_path")


def _require_same_tokens(teacher: CheckedTeacher, policy: Mapping[str, int], own: Mapping[str, int]) -> None:
    if differing := policy.items() ^ own.items():
        token, _ = min(differing, key=lambda pair: pair[::-1])
        ids = (f"token {tokens[token]}" if token in tokens else "unknown" for tokens in (policy, own))
        raise UserError(
            f"{teacher} has another vocabulary than the policy, whose token ids it would read: "
            f"{quote(token)} is {next(ids)} to the policy and {next(ids)} to the teacher. Give a model with "
            "the same tokenizer."
        )


def _rows(model: PretrainedConfig) -> int:
    return model.get_text_config().vocab_size


def assign_rows(choice: TeacherChoice, sets: Sequence[Prompts]) -> dict[int, Prompt | None]:
    """Refuse a row that has no teacher. For each teacher with rows, return one with images, if it has any."""
    examples: dict[int, Prompt | None] = {}
    for prompts in sets:
        pictured = prompts.rows.with_images(prompts.indices)
        if len(choice.keys) == 1:
            examples[0] = examples.get(0) or (prompts[pictured[0]] if pictured else None)
            continue
        chosen = list(map(choice.index_for, prompts.data_rows()))
        examples = dict.fromkeys(chosen) | examples
        for place in pictured:
            examples[chosen[place]] = examples[chosen[place]] or prompts[place]
    return examples


def check_images(
    teacher: CheckedTeacher, policy: PretrainedConfig, images: ImageSettings, prompt: Prompt
) -> None:
    """A prompt has a token for each of the policy's image features, and the teacher must make as many."""
    where = prompt.data_row.where
    if not reads_images(teacher.config) or unpacked_reason_for(teacher.config):
        raise UserError(f"{where} has images, which its teacher cannot read: {teacher}. Give one that can.")
    data = [image.data for image in prompt.images()]
    of_policy, of_teacher = (
        {name: tensor.shape for name, tensor in Pixels(settings)(*data).items()}
        for settings in (images, replace(images, model_path=teacher.path))
    )
    if of_policy != of_teacher or policy.image_token_id != teacher.config.image_token_id:
        raise UserError(
            f"{teacher} turns the images of {where} into other tokens than the policy does. Give a model "
            "with the same image processor."
        )


def check_lengths(
    config: Config, teacher: CheckedTeacher, prompts: Sequence[Prompt], longest: int
) -> Iterator[str]:
    try:
        warnings = model_checks.check_prompts(config, teacher.config, prompts) if prompts else []
    except UserError as error:
        raise UserError(f"For {teacher}: {error}") from None
    yield from (f"For {teacher}: {warning}" for warning in warnings)
    yield from model_checks.check_positions(teacher.path, teacher.trust_remote_code, longest)


def with_teachers(
    settings: WorkerSettings, config: Config, policy: PretrainedConfig, teachers: Sequence[CheckedTeacher]
) -> WorkerSettings:
    if not teachers:
        return settings
    keys, actor = config.distillation, settings.actor
    # A pass without gradients holds only one layer's activations, so no sequence needs to be split.
    sharding = Sharding(
        group_size=actor.sharding.group_size,
        on_host=keys.fsdp_config.offload_policy,
        compiles=actor.sharding.compiles,
        timeout=actor.sharding.timeout,
    )
    budget = TokenBudget(keys.max_token_len_per_gpu) if keys.max_token_len_per_gpu else actor.update_budget
    specs = []
    for teacher, (ranks, group_size) in zip(teachers, _places(config), strict=True):
        path, is_unpacked = from_anywhere(teacher.path), unpacked_reason_for(teacher.config)
        own_budget = TokenBudget(sequences=1) if is_unpacked else budget
        has_tower = reads_images(teacher.config) and not is_unpacked
        role = RoleSpec(
            path,
            teacher.trust_remote_code,
            replace(sharding, group_size=group_size or sharding.group_size),
            own_budget,
            own_budget,
            # Not `is_frozen`, which would take the features that the policy's tower has made.
            images=replace(actor.images, model_path=path, is_frozen=False)
            if actor.images and has_tower
            else None,
            offloads_weights=keys.fsdp_config.param_offload and not sharding.on_host,
        )
        specs.append(TeacherSpec(teacher.section, role, ranks))
    mode = keys.distillation_loss.loss_mode
    reading = TeacherReading(
        mode if mode == "reverse_kl" or mode == "forward_kl" else "top_k" if "topk" in mode else "logprobs",
        keys.distillation_loss.topk,
        _rows(policy),
        settings.head.chunk_size,
    )
    return replace(settings, teachers=specs, teacher_reading=reading)


def _places(config: Config) -> list[tuple[range | None, int | None]]:
    """Return each teacher's ranks in the teachers' pool, and how many of them hold one copy."""
    keys = config.distillation
    if not keys.has_pool:
        return [(None, None)] * len(keys.teachers)
    shares = keys.device_shares() or []
    ends = accumulate(devices for devices, _ in shares)
    return [(range(end - devices, end), size) for end, (devices, size) in zip(ends, shares, strict=True)]
