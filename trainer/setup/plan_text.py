"""The plan as start-up prints it."""

import torch

from trainer.data.prompts import describe_truths
from trainer.setup.plan import Plan
from trainer.store.run_folder import output_folder
from workers.balancing import plan_passes
from workers.native import library
from workers.packing import GroupShape, MicroBatch
from workers.settings import EngineSettings


def describe(plan: Plan) -> dict[str, str]:
    """The plan as labelled lines, in the units that the keys count in."""
    config, workers = plan.config, plan.config.actor_rollout_ref
    actor, n, batch = workers.actor, workers.rollout.n, config.data.train_batch_size
    mini_batches, short = divmod(batch, actor.ppo_mini_batch_size)
    steps_an_epoch, remainder = divmod(plan.training.kept, batch)
    updates = (
        f"{(mini_batches + bool(short)) * actor.ppo_epochs} a step, "
        f"each on {actor.ppo_mini_batch_size} prompts ({actor.ppo_mini_batch_size * n} responses)"
    )
    if short:
        updates += f" but the last of a pass, on {short}"
    lines = {
        "Model": f"{workers.model.path}; {_path(plan)}",
        "Machine": _machine(plan),
        "CPU kernels": _cpu_kernels(plan),
        "Validation": plan.validation.describe() if plan.validation.prompts else "none",
        "Ground truth": describe_truths(plan.training, plan.validation),
        "Agents": _agents(plan),
        "Reward": plan.reward.name,
        "Reward models": _reward_models(plan),
        "Teachers": _teachers(plan),
    }
    training = {
        "Algorithm": _algorithm(plan),
        "Trains": _adapter(plan),
        "Layout": _layout(plan),
        "Training data": f"{plan.training.describe()}; the longest prompt has {plan.longest_prompt:,} tokens",
        "Step": f"{batch} prompts x {n} samples = {batch * n} responses "
        f"of up to {config.data.max_response_length} tokens",
        "Dataflow": _dataflow(plan),
        "Updates": updates,
        "Micro-batches": _micro_batches(plan),
        "Steps": f"{plan.schedule.total_steps:,} in total; an epoch has {steps_an_epoch:,}"
        + (f" and drops the last {remainder} rows" if remainder and plan.buffer.draws_whole_batches else ""),
        "Validates": _validations(plan),
        "Checkpoints": _checkpoints(plan),
        "Final model": "saved" if config.trainer.save_final_model else "not saved (trainer.save_final_model)",
    }
    lines |= ({} if config.trainer.val_only else training) | {
        "Run folder": str(output_folder(config.trainer))
    }
    return {label: text for label, text in lines.items() if text}


def _agents(plan: Plan) -> str:
    if not plan.episodes:
        return ""
    names = (
        name + ", which may give the reward" * a.gives_reward for name, a in plan.episodes.agents.items()
    )
    tokens = plan.config.data.max_response_length
    return f"{'; '.join(names)}; an episode has {tokens:,} tokens for its turns and tool results"


def _validations(plan: Plan) -> str:
    trainer = plan.config.trainer
    if not plan.config.validates:
        return ""
    if trainer.test_freq < 1:
        return "only before training (trainer.test_freq)"
    first = "before training, " if trainer.val_before_train else ""
    return f"{first}every {trainer.test_freq} steps, and after the last"


def _checkpoints(plan: Plan) -> str:
    trainer = plan.config.trainer
    minutes = trainer.save_interval_minutes
    if trainer.save_freq < 1:
        return f"every {minutes:g} minutes, and the last; the newest is kept" if minutes else "none"
    kept = f"the newest {trainer.max_actor_ckpt_to_keep}" if trainer.max_actor_ckpt_to_keep else "all"
    best = ", and the best validation's" if trainer.test_freq > 0 else ""
    between = f"\nand one to resume from after {minutes:g} minutes without any" if minutes else ""
    return f"every {trainer.save_freq} steps, and the last; {kept} are kept{best}{between}"


def _machine(plan: Plan) -> str:
    workers = plan.config.actor_rollout_ref
    cluster = plan.cluster
    if cluster.address:
        shape = f"{cluster.training_pool.nodes} x {cluster.training_pool.gpus_per_node}"
        device = f"{plan.workers.device.type} ({shape} Ray actors"
        device += (
            f", FSDP2 over {plan.workers.actor.sharding.group_size})"
            if cluster.training_pool.count > 1
            else ")"
        )
    elif plan.workers.device.type == "cuda":
        device = f"cuda ({torch.cuda.get_device_name()})" if torch.cuda.is_available() else "cuda"
    else:
        threads = torch.get_num_threads()
        device = f"cpu ({threads} thread{'s' * (threads > 1)})"
    return (
        f"{cluster.training_pool.count} worker{'s' * (cluster.training_pool.count > 1)} on {device}; "
        f"actor in {workers.actor.fsdp_config.dtype}, "
        f"{workers.rollout.name} rollout engine in "
        f"{workers.rollout.dtype}{_split(plan.workers.engine)}{_engine_place(plan)}"
    )


def _cpu_kernels(plan: Plan) -> str:
    workers = plan.workers
    dtypes = {workers.compute_dtype, workers.engine.dtype} & set(library.DTYPES)
    if workers.device.type != "cpu" or plan.unpacked_reason or not dtypes:
        return ""
    slower = f"torch's, which are slower than Cohort's ({library.kernels().why_missing})"
    return "Cohort's" if all(map(library.serves_dtype, dtypes)) else slower


def _split(engine: EngineSettings) -> str:
    return f", tensor parallel over {engine.tensor_parallel}" if engine.tensor_parallel > 1 else ""


def _reward_models(plan: Plan) -> str:
    lines = []
    for reward in plan.reward_models.placed.values():
        engine, pool = reward.settings.engine, reward.pool
        where = f"{pool.nodes} x {pool.gpus_per_node} devices of its own" if pool else "the trainer's devices"
        lines.append(f"{reward.settings.model.path}: {engine.name} on {where}{_split(engine)}")
    return "\n".join(lines)


def _teachers(plan: Plan) -> str:
    keys, lines = plan.config.distillation, []
    for teacher in plan.workers.teachers:
        own, role, where = keys.teachers[teacher.section], teacher.role, "on the trainer's devices"
        if teacher.ranks:
            devices, size = len(teacher.ranks), role.sharding.group_size
            where = f"on {devices} device{'s' * (devices > 1)} of its own, with a copy on every {size}"
        parts = {
            f"{own.model_path} {where}": True,
            f"for {keys.teacher_key}={own.key}": len(keys.teachers) > 1,
            "offloaded between its passes": role.offloads_weights,
            "its weights stay on the host": role.sharding.on_host,
            "one sequence at a time": role.score_budget.sequences == 1,
        }
        lines.append("; ".join(text for text, applies in parts.items() if applies))
    return "\n".join(lines)


def _engine_place(plan: Plan) -> str:
    if pool := plan.cluster.rollout_pool:
        return f", on {pool.nodes} x {pool.gpus_per_node} devices of its own"
    return f", on the server at {plan.server.settings.url}" if plan.server else ""


def _algorithm(plan: Plan) -> str:
    config, algorithm, objective = plan.config, plan.algorithm, plan.algorithm.objective
    taught = ""
    if distillation := objective.distillation:
        taught = f"distillation by {distillation.mode}{' as a policy gradient' * bool(distillation.clipping)}"
        if distillation.coef is None:
            return f"{taught}, and no other loss"
    parts = {
        f"{algorithm.estimator} advantages": True,
        f"{objective.policy_loss} loss": True,
        "a critic": algorithm.has_critic,
        "one more greedy response a prompt": algorithm.has_greedy_baseline,
        "KL in the loss": objective.kl_coef is not None,
        f"{config.algorithm.kl_ctrl.type} KL in the reward": config.algorithm.use_kl_in_reward,
        f"importance weights by {config.importance_level}": objective.importance,
        taught: taught,
    }
    return ", ".join(text for text, applies in parts.items() if applies)


def _dataflow(plan: Plan) -> str:
    buffer = plan.buffer
    needed, is_continuous = buffer.round_size or buffer.batch_size, plan.config.is_continuous
    parts = {
        f"continuous, with a staleness of up to {buffer.max_staleness}": is_continuous,
        "filtered" if is_continuous else f"filtered, in rounds of {needed} groups": buffer.round_size,
        f"{buffer.started_for(needed)} groups are started for {needed}": buffer.oversample_ratio,
        f"leftovers go on for up to {buffer.max_staleness} steps": buffer.partial_rollout
        and not is_continuous,
        "the next batch is sampled during training": plan.config.prefetches,
        "scoring overlaps sampling": plan.config.overlaps_scoring,
    }
    return "; ".join(text for text, applies in parts.items() if applies)


def _path(plan: Plan) -> str:
    if plan.unpacked_reason:
        return f"one sequence at a time, as {plan.unpacked_reason}"
    states = ", with its recurrent states" if plan.anatomy.states else ""
    return f"prompt computed once a group{states}, as that matched single sequences in a trial"


def _layout(plan: Plan) -> str:
    sharding, images = plan.workers.actor.sharding, plan.workers.actor.images
    parts = {
        f"each sequence is split over {sharding.sequence_parallel} workers": sharding.sequence_parallel > 1,
        f"each layer's experts are split over {sharding.expert_parallel} workers": sharding.expert_parallel
        > 1,
        "weights and optimizer stay on the host": sharding.on_host,
        "the layers are compiled": sharding.compiles,
        "the vision tower is frozen": images and images.is_frozen,
    }
    lines = ["; ".join(text for text, applies in parts.items() if applies), *plan.layout_notes]
    return "\n".join(filter(None, lines))


def _adapter(plan: Plan) -> str:
    if not (lora := plan.workers.actor.lora):
        return "all weights"
    start = f", starting from {lora.start}" if lora.start else ""
    return f"a LoRA adapter of rank {lora.config.r} and alpha {lora.config.lora_alpha}{start}"


def update_passes(plan: Plan, shape: GroupShape) -> list[list[MicroBatch]]:
    """Plan an update of the actor on groups of one shape. Ranks that split sequences count as one."""
    actor, groups = plan.workers.actor, plan.config.actor_rollout_ref.actor.ppo_mini_batch_size
    together = actor.sharding.sequence_parallel
    ranks = plan.cluster.training_pool.count // together
    return plan_passes([shape] * groups, actor.update_budget.over(together), ranks)


def _micro_batches(plan: Plan) -> str:
    workers, budget = plan.config.actor_rollout_ref, plan.workers.actor.update_budget
    longest = GroupShape(plan.longest_prompt, [plan.config.data.max_response_length] * workers.rollout.n)
    planned = update_passes(plan, longest)
    size = f"up to {budget.tokens:,} tokens" if budget.tokens else "one response"
    if count := budget.unshared_sequences:
        size = f"as many tokens as {count} response{'s' * (count > 1)} with a prompt each"
    text = f"{len(planned[0])} an update a worker at full length, of {size}"
    pieces = sum(len(batch.pieces) for passes in planned for batch in passes)
    if pieces > workers.actor.ppo_mini_batch_size and not plan.unpacked_reason:
        times = pieces / workers.actor.ppo_mini_batch_size
        text += f"; a group is then split, and its prompt computed {times:.3g} times"
    return text
