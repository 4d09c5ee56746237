"""Get a model ready to be validated: on the run's own workers, or behind an endpoint."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from trainer.base.errors import UserError
from trainer.config.keys import MODEL
from trainer.config.schema import Config
from trainer.data.holding_out import hold_out
from trainer.data.prompts import Prompt, describe_truths, load_prompts
from trainer.evaluation.endpoint import EndpointEngine, ReplyScorer
from trainer.evaluation.model import find_model
from trainer.rollout.scoring import Scorer
from trainer.run.training import explaining_memory, start, with_agents
from trainer.setup.episodes.agents import Agents
from trainer.setup.plan import make_plan
from trainer.setup.plan_text import describe
from trainer.setup.rewards import build_reward, truth_readers, with_reward_models_in_this_process
from workers.interfaces import RolloutEngines


@dataclass(frozen=True)
class Setup:
    config: Config
    prompts: list[Prompt]
    scorer: Scorer
    # A checkpoint's, else 0.
    step: int
    plan: dict[str, str]
    warnings: list[str]
    # Loads the weights.
    start: Callable[[], RolloutEngines]


def on_workers(config: Config, folder: Path, stack: ExitStack) -> Setup:
    # In the results' folder, which all nodes see and which has room for a model.
    scratch = stack.enter_context(TemporaryDirectory(dir=folder.resolve(), prefix=".export"))
    model, template = find_model(config, Path(scratch)), config.actor_rollout_ref.model.custom_chat_template
    values = {
        f"{MODEL}.path": model.path,
        f"{MODEL}.lora_adapter_path": model.adapter,
        f"{MODEL}.custom_chat_template": template or model.chat_template,
    }
    plan = make_plan(config.replace(values), stack)
    stack.enter_context(explaining_memory(plan))
    lines = {label: text for label, text in describe(plan).items() if label != "Run folder"}
    return Setup(
        plan.config,
        list(plan.validation.prompts),
        Scorer(plan.reward, plan.tokenizer, plan.end_ids),
        model.step,
        lines | {"Model": model.description},
        model.warnings + plan.warnings,
        lambda: with_agents(plan, start(plan, folder, stack)[1], stack),
    )


def on_endpoint(config: Config, folder: Path, stack: ExitStack) -> Setup:
    config, data, warnings = with_reward_models_in_this_process(config), config.data, []
    if config.reward_models:
        warnings.append("With an endpoint, local reward models run in this process, on the torch engine.")
    reward, models = build_reward(config, stack)
    lacking = {"response_ids": "an endpoint gives no token ids"}
    if config.eval.endpoint.extra_body.get("skip_special_tokens") is not False:
        lacking["raw_solution_str"] = (
            "an endpoint drops special tokens (vLLM keeps them with "
            "+eval.endpoint.extra_body.skip_special_tokens=false)"
        )
    reward.require_keywords(lacking)
    reads = truth_readers(config, reward.terms), any(term.source.reads_columns for term in reward.terms)
    agents = Agents(config)
    if data.val_fraction:
        whole = load_prompts(data.train_files, -1, data, config.data_seed, None, *reads, agents=agents)
        _, rows = hold_out(whole.prompts.rows, data, config.data_seed)
    else:
        rows = load_prompts(
            data.val_files,
            data.val_max_samples,
            data,
            config.data_seed,
            None,
            *reads,
            for_validation=True,
            agents=agents,
        )
    prompts = list(rows.prompts)
    if row := next((prompt.data_row for prompt in prompts if prompt.data_row.agent), None):
        raise UserError(
            f"{row.where} is for the agent {row.agent}, whose episodes need token ids, and eval.endpoint.url "
            f"returns text. Give the model as {MODEL}.path instead."
        )
    engine = EndpointEngine(config, prompts, folder.parent, stack)
    warnings += rows.warnings
    warnings += reward.check(prompt.data_row for prompt in prompts)

    def load_reward_models() -> RolloutEngines:
        models.load_in_this_process()
        reward.check_loaded()
        return engine

    plan = {
        "Model": f"{config.eval.endpoint.model or 'the one served'} at {engine.url}",
        "Validation": rows.describe(),
        "Ground truth": describe_truths(rows),
        "Reward": reward.name,
    }
    scorer = ReplyScorer(reward, config.data.apply_chat_template_kwargs)
    return Setup(config, prompts, scorer, 0, plan, warnings, load_reward_models)
