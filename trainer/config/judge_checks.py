"""The conflicts and unused keys of judges, generative reward models, rate limits and the code sandbox."""

from collections.abc import Callable, Iterator

from trainer.config.keys import ROLLOUT, Flat, flatten
from trainer.config.reward_schema import Judge, Source
from trainer.config.schema import Config

_LIMITS = ("max_concurrent", "max_rpm", "max_tpm")
_RUBRICS = ("rubric", "rubric_path", "rubric_key")
_SECONDS_FOR_A_JUDGE = 300


def default_timeout(values: Flat) -> Flat:
    """Return `reward.timeout` for a function that waits for a language model, or else nothing."""
    named = values["reward.sources"] if isinstance(values["reward.sources"], dict) else {}
    sources = [{key.removeprefix("reward."): value for key, value in values.items()}]
    sources += [flatten(source) for source in named.values() if isinstance(source, dict)]
    waits = any(
        source.get("custom_reward_function.path")
        and (source.get("reward_model.enable") or source.get("reward_manager.name") == "rate_limited")
        for source in sources
    )
    return {"reward.timeout": _SECONDS_FOR_A_JUDGE} if waits else {}


def conflicts(config: Config) -> Iterator[str]:
    reward = config.reward
    for section, source in reward.by_section.items():
        model, key = source.reward_model, f"{section}.reward_model"
        function = f"{section}.custom_reward_function.path"
        if source.generates and model.enable and model.type == "polar":
            yield f"POLAR writes no text for a function or a judge. Move {key} to a source of its own."
        if source.custom_reward_function.path and source.judge.has_rubric:
            yield (
                f"Both {function} and a rubric under {section}.judge are set. Remove one, or give each a "
                "name under reward.sources to add them up."
            )
        elif source.custom_reward_function.path and model.enable and source.remote.url:
            yield (
                f"{function} is set beside a model at {section}.remote.url. To add their scores up, give "
                "each a name under reward.sources. To have the function call that server, turn the model "
                f"off and set +{section}.custom_reward_function.reward_kwargs.reward_router_address."
            )
        elif source.judge.has_rubric:
            yield from _judge_conflicts(config, section, source)
    short_form = {f"reward.judge.{name}": getattr(reward.judge, name) for name in _RUBRICS}
    short_form |= {f"reward.{name}": getattr(reward, name) for name in _LIMITS}
    for key in (key for key, value in short_form.items() if value and reward.sources):
        yield f"{key} is the short form for a single source. Move it under a name in reward.sources."


def _judge_conflicts(config: Config, section: str, source: Source) -> Iterator[str]:
    judge, key = source.judge, f"{section}.judge"
    if not (source.remote.url or source.reward_model.enable):
        yield (
            f"{key} has a rubric, and needs a model. Set {section}.remote.url to an OpenAI-compatible "
            f"server, or {section}.reward_model.enable=true and model_path."
        )
    if judge.rubric and judge.rubric_path:
        yield f"{key}.rubric and {key}.rubric_path each give the rubric. Set one of them to null."
    if judge.min_score >= judge.max_score:
        yield f"{key}.max_score={judge.max_score} must be above {key}.min_score={judge.min_score}."
    if not source.remote.url and (others := sorted(judge.extra_body.keys() - {"chat_template_kwargs"})):
        yield f"{key}.extra_body.{others[0]} is for a server. A local judge takes only chat_template_kwargs."
    if judge.mode == "rank" and not config.trainer.val_only:
        if config.actor_rollout_ref.rollout.n == 1:
            yield f"{key}.mode=rank compares a group's responses. Raise {ROLLOUT}.n, or set mode=score."
        elif config.algorithm.adv_estimator == "remax":
            yield f"remax scores its greedy response alone, which a ranking cannot. Set {key}.mode=score."


def mark_unused(config: Config, mark: Callable[[object, str, str, str], None]) -> None:
    """`mark` is that of `unused.py`."""
    reward, runs_code = config.reward, False
    for section, source in reward.by_section.items():
        _mark_source(section, source, mark)
        runs_code |= not (source.generates or source.reward_model.enable) and source.rule in (None, "code")
    mark(reward.sources, "reward.sources defines the reward", "reward", "judge estimated_tokens_per_request")
    only_judges = all(source.judge.has_rubric for source in reward.by_section.values())
    mark(only_judges, "only models compute the reward", "reward", "num_workers timeout")
    limits = [s.calls_at_once for s in reward.by_section.values() if s.custom_reward_function.path]
    mark(limits and all(limits), "max_concurrent limits the calls", "reward", "max_concurrency")
    others = " ".join(name for name in type(reward.sandbox_fusion).model_fields if name != "url")
    mark(not reward.sandbox_fusion.url, "no sandbox's url is set", "reward.sandbox_fusion", others)
    mark(not runs_code, "no rule runs code", "reward.sandbox_fusion", f"url {others}")


def _mark_source(section: str, source: Source, mark: Callable[[object, str, str, str], None]) -> None:
    judge, model, key = source.judge, source.reward_model, f"{section}.reward_model"
    is_served = judge.has_rubric and source.remote.url
    mark(not source.max_tpm, "max_tpm is not set", section, "estimated_tokens_per_request")
    is_limited = source.custom_reward_function.path or is_served
    limits = " ".join([*_LIMITS, "estimated_tokens_per_request"])
    mark(not is_limited, "neither a function nor a judge's server is called", section, limits)
    mark(is_served and source.max_concurrent, "max_concurrent is set", section, "remote.max_concurrency")
    mark(is_served, "a judge gets one chat a request", f"{section}.remote", "server_type batch_size")
    mark(judge.has_rubric, "a judge computes the reward", section, "rule")
    mark(judge.mode != "rank", "the judge does not rank", f"{section}.judge", "orders")
    mark(not judge.has_rubric, "no rubric is set", f"{section}.judge", " ".join(Judge.model_fields))
    if model.enable and source.generates:
        mark(True, "the model writes text", key, "label max_length")
    elif model.enable and not source.remote.url:
        mark(True, f"{key}.max_length decides", f"{key}.rollout", "prompt_length response_length")


def warnings(config: Config) -> Iterator[str]:
    """Settings with which a local judge's prompts are likely to be too long."""
    for section, source in config.reward.by_section.items():
        if source.judge.has_rubric and not source.remote.url:
            count = config.actor_rollout_ref.rollout.n if source.judge.mode == "rank" else 1
            longest, room = count * config.data.max_response_length, source.reward_model.rollout.prompt_length
            if longest >= room and not config.trainer.val_only:
                yield (
                    f"The judge may have to read {longest} tokens of responses beside its rubric and the "
                    f"prompt, and fails on more than {section}.reward_model.rollout.prompt_length={room}."
                )
