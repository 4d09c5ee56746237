"""One run of `benchmarks.learning`, in Cohort or in TRL, with the same settings, rows, reward and clock."""

import json
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.support.measuring import replaced
from benchmarks.support.trl_run import TrlSettings, common_options
from benchmarks.support.workloads import SAVE_NOTHING, Workload
from data_prep.json_output import generate_records
from reward.records import Score
from reward.rules import json_match

# The quickstart's step. Its prompts have about this many tokens.
WORK = Workload(prompts=4, n=8, prompt_tokens=66, response_tokens=40, ignore_eos=False)
_ACTOR, _ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
# Each line is one setting, as Cohort and as TRL spell it.
SETTINGS: list[tuple[list[str], dict[str, Any]]] = [
    ([f"{_ACTOR}.loss_agg_mode=token-mean"], {"loss_type": "dapo"}),
    ([f"{_ACTOR}.ppo_epochs=1"], {"num_iterations": 1}),
    # TRL's epsilon is fixed.
    (["algorithm.norm_adv_by_std_in_grpo=true", "algorithm.adv_epsilon=1e-4"], {"scale_rewards": "group"}),
    (["algorithm.mask_truncated_responses=false"], {"mask_truncated_completions": False}),
    ([f"{_ACTOR}.optim.lr=2e-5"], {"learning_rate": 2e-5}),
    ([f"{_ACTOR}.optim.lr_scheduler_type=constant"], {"lr_scheduler_type": "constant", "warmup_steps": 0}),
    ([f"{_ACTOR}.optim.betas=[0.9,0.999]"], {"adam_beta1": 0.9, "adam_beta2": 0.999}),
    ([f"{_ACTOR}.optim.eps=1e-8"], {"adam_epsilon": 1e-8}),
    # Above 0 they would differ, since TRL spares the norms' weights.
    ([f"{_ACTOR}.optim.weight_decay=0"], {"weight_decay": 0.0}),
    ([f"{_ACTOR}.optim.clip_grad=1"], {"max_grad_norm": 1.0}),
    ([f"{_ROLLOUT}.temperature=1"], {"temperature": 1.0}),
    ([f"{_ROLLOUT}.top_p=1", f"{_ROLLOUT}.top_k=0"], {"top_p": 1.0, "top_k": 0}),
    ([f"{_ACTOR}.fsdp_config.dtype=float32"], {"bf16": False}),
]


@dataclass(frozen=True)
class Task:
    model: str
    seed: int
    steps: int
    test_freq: int
    held_out: int
    # Above 0, Cohort reads the seed's prompts but samples from another random stream.
    repeat: int = 0

    def train_rows(self) -> list[dict[str, Any]]:
        return [record.fields for record in generate_records("train", self.steps * WORK.prompts, self.seed)]

    def held_out_rows(self) -> list[dict[str, Any]]:
        """The same for every seed."""
        return [record.fields for record in generate_records("test", self.held_out)]


@dataclass
class Curve:
    """Held-out scores, each with the wall and CPU seconds before it that were not spent on evaluation."""

    started_at: float
    points: list[dict[str, float]] = field(default_factory=list)
    _evaluating_s: float = 0.0
    _evaluating_cpu_s: float = 0.0

    def evaluate(self, step: int, score: Callable[[], Sequence[Score]]) -> None:
        wall, cpu = time.time(), time.process_time()
        scores = score()
        self.points.append(
            {
                "step": step,
                "accuracy": statistics.fmean(float(score.parts["acc"]) for score in scores),
                "reward": statistics.fmean(score.value for score in scores),
                "wall_s": wall - self.started_at - self._evaluating_s,
                "cpu_s": cpu - self._evaluating_cpu_s,
            }
        )
        self._evaluating_s += time.time() - wall
        self._evaluating_cpu_s += time.process_time() - cpu


def train_cohort(task: Task, folder: Path, curve: Curve, overrides: Sequence[str] = ()) -> None:
    from trainer import main_ppo
    from trainer.loop.validation import Validated, validate

    def timed_validate(settings: Any, prompts: Any, step: int, *rest: Any) -> Validated:
        results = []

        def score() -> list[Score]:
            results.append(validate(settings, prompts, step, *rest))
            return [score for group in results[0].batch for score in group.scores]

        curve.evaluate(step, score)
        return results[0]

    for name, rows in (("train", task.train_rows()), ("test", task.held_out_rows())):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    arguments = [
        "--config-name=quickstart",
        f"data.train_files={folder / 'train.jsonl'}",
        f"data.val_files={folder / 'test.jsonl'}",
        "data.val_max_samples=-1",
        "data.shuffle=false",
        # A random model's tokenizer knows few words.
        "data.skip_prompt_checks=[tokenizer]",
        f"data.train_batch_size={WORK.prompts}",
        f"data.max_response_length={WORK.response_tokens}",
        f"actor_rollout_ref.model.path={task.model}",
        f"{_ROLLOUT}.n={WORK.n}",
        "trainer.device=cpu",
        f"trainer.seed={task.seed + 1000 * task.repeat}",
        f"trainer.total_training_steps={task.steps}",
        f"trainer.test_freq={task.test_freq}",
        f"trainer.default_local_dir={folder / 'run'}",
        "trainer.resume_mode=disable",
        *SAVE_NOTHING,
        *(key for keys, _ in SETTINGS for key in keys),
        *overrides,
    ]
    with replaced("trainer.run.training.validate", timed_validate):
        if status := main_ppo.main(arguments):
            raise SystemExit(status)


def _grade(response: str, reward_model: dict[str, str]) -> Score:
    """The rule that Cohort applies to these rows."""
    return json_match.grade(
        response, json_match.Target([json_match.read_truth(reward_model["ground_truth"])])
    )


def _greedy_scores(model: Any, tokenizer: Any, rows: Sequence[dict[str, Any]]) -> list[Score]:
    inputs = tokenizer.apply_chat_template(
        [row["prompt"] for row in rows],
        add_generation_prompt=True,
        padding=True,
        tokenizer_kwargs={"padding_side": "left"},
        return_tensors="pt",
    )
    ids = model.eval().generate(
        **inputs, do_sample=False, max_new_tokens=WORK.response_tokens, use_cache=True
    )
    model.train()
    responses = tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return [_grade(response, row["reward_model"]) for response, row in zip(responses, rows, strict=True)]


def train_trl(task: Task, folder: Path, curve: Curve, settings: TrlSettings) -> Any:
    """Returns the trainer."""
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    held_out = task.held_out_rows()

    def reward(completions: list[Any], reward_model: list[Any], **_: object) -> list[float | None]:
        pairs = zip(completions, reward_model, strict=True)
        return [_grade(completion[0]["content"], truth).value for completion, truth in pairs]

    # TRL's own evaluation samples, and reports only the reward.
    class Evaluation(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            step = trainer.state.global_step
            if step % task.test_freq == 0 or step == task.steps:
                curve.evaluate(
                    step, lambda: _greedy_scores(trainer.model, trainer.processing_class, held_out)
                )

        on_train_begin = on_step_end

    config = GRPOConfig(
        output_dir=str(folder / "run"),
        use_cpu=True,
        model_init_kwargs={"dtype": "float32", "attn_implementation": settings.attention},
        seed=task.seed,
        max_steps=task.steps,
        logging_steps=1,
        **common_options(WORK, settings),
        **{name: value for _, options in SETTINGS for name, value in options.items()},
    )
    trainer = GRPOTrainer(
        task.model, reward, config, Dataset.from_list(task.train_rows()), callbacks=[Evaluation()]
    )
    trainer.train()
    return trainer


def main(folder: Path, started_at: float) -> None:
    asked, curve = json.loads((folder / "task.json").read_text()), Curve(started_at)
    task = Task(**asked["task"])
    if asked["trl"]:
        train_trl(task, folder, curve, TrlSettings(**asked["trl"]))
    else:
        train_cohort(task, folder, curve)
    (folder / "curve.partial").write_text(json.dumps(curve.points))
    (folder / "curve.partial").rename(folder / "curve.json")


if __name__ == "__main__":
    main(Path(sys.argv[1]), float(sys.argv[2]))
