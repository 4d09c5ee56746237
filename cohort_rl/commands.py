"""The commands, and the help that their parsers cannot show without slow imports."""

from typing import NamedTuple


class Command(NamedTuple):
    summary: str
    module: str  # its `main` takes the arguments
    # `{cohort}` stands for the program. A text without a usage line follows the help of the module's parser.
    help: str = ""


_CONFIG_FLAGS = """\
  --config-name NAME  start from NAME.yaml, such as the built-in quickstart
  --config-dir DIR    a folder with such files of your own"""

_KEYS = "`{cohort} keys PATTERN` explains the keys."

_TRAIN = f"""\
usage: {{cohort}} train [-m] [--config-name NAME] KEY=VALUE ...

Train a model. The keys are verl's, and a run needs at least data.train_files
and actor_rollout_ref.model.path. {_KEYS}

options:
{_CONFIG_FLAGS}
  -m, --multirun      a sweep: one job for each combination of KEY=A,B
  --cfg job           print the config and stop

examples:
  {{cohort}} train --config-name quickstart
  {{cohort}} train --config-name quickstart -m trainer.seed=1,2,3
  {{cohort}} train data.train_files=data/gsm8k/train.parquet \\
      actor_rollout_ref.model.path=Qwen/Qwen2.5-0.5B-Instruct \\
      actor_rollout_ref.rollout.n=8 algorithm.adv_estimator=grpo

The exit status is 0 after the last step, 75 after saving and stopping on a
signal, 130 on an interrupt, and 1 on an error."""

_CHECK = f"""\
It checks the batch plan, the rows, one prompt, the memory and the reward. It
needs no GPU, and without --model does not load the policy's weights.
{_KEYS}

examples:
  {{cohort}} check --config-name quickstart
  {{cohort}} check --config-name quickstart --model"""

_EVAL = f"""\
usage: {{cohort}} eval [-m] [--config-name NAME] KEY=VALUE ...

Score a model, a checkpoint or an endpoint on data.val_files, with a run's own
keys and those under eval. {_KEYS}

options:
{_CONFIG_FLAGS}
  -m, --multirun      a sweep: one job for each combination of KEY=A,B

examples:
  {{cohort}} eval --config-name quickstart
  {{cohort}} eval data.val_files=data/gsm8k/test.parquet \\
      actor_rollout_ref.model.path=checkpoints/my/run/global_step_100"""

_EXPORT = """\
usage: {cohort} export [--adapter-only] [--base-model MODEL] [--dtype DTYPE]
           [--trust-remote-code] CHECKPOINT OUT

Write a checkpoint's model as a folder that transformers loads.

arguments:
  CHECKPOINT          a global_step_N folder, or with --dtype a final_model
  OUT                 the folder to write, which must be new or empty
  --adapter-only      write a LoRA run's adapter alone
  --base-model MODEL  the model that a LoRA run started from, if it has moved
  --dtype DTYPE       bfloat16 or float32; by default the precision that the run sampled in
  --trust-remote-code run code that comes with the model

example:
  {cohort} export checkpoints/my/run/global_step_100 my-model"""

_REPORT = """\
The page shows responses if the run has set trainer.rollout_data_dir.

examples:
  {cohort} report checkpoints/cohort/quickstart -o report.html
  {cohort} report checkpoints/my/first checkpoints/my/second -o both.html"""

_RESCORE = f"""\
{_KEYS}

examples:
  {{cohort}} rescore rollouts reward.custom_reward_function.path=new_reward.py
  {{cohort}} rescore rollouts --config-path checkpoints/my/run \\
      --config-name config reward.missing_eos_penalty=0.5"""

COMMANDS = {
    "train": Command("train a model", "trainer.main_ppo", _TRAIN),
    "check": Command("check a run's keys, data, memory and reward first", "trainer.check", _CHECK),
    "eval": Command("score a model, a checkpoint or an endpoint", "trainer.main_eval", _EVAL),
    "export": Command("write a checkpoint as a transformers folder", "trainer.export", _EXPORT),
    "report": Command("write an HTML report on runs", "trainer.report", _REPORT),
    "rescore": Command("score saved responses with another reward", "trainer.rescore", _RESCORE),
    "keys": Command("list the keys, with their defaults and meanings", "cohort_rl.keys"),
}

PREP = "convert a data set to rows for training"
PREPROCESSORS = {
    "dapo_math": Command("maths problems with a short final answer", "data_prep.dapo_math"),
    "directory": Command("a generated task with a tool: look people up", "data_prep.directory"),
    "gsm8k": Command("GSM8K's questions and worked answers", "data_prep.gsm8k"),
    "hh_rlhf": Command("HH-RLHF transcripts", "data_prep.hh_rlhf"),
    "json_output": Command("tasks that ask for JSON: generated, or your own", "data_prep.json_output"),
    "math_lighteval": Command("MATH's problems and worked solutions", "data_prep.math_lighteval"),
    "shapes": Command("a generated task with images: count the shapes", "data_prep.shapes"),
    "sharegpt": Command("chats in ShareGPT's or OpenAI's form", "data_prep.sharegpt"),
}

OVERVIEW = """\
usage: {cohort} COMMAND ...

Train language models with reinforcement learning.

commands:
{choices}

examples:
  {cohort} train --config-name quickstart
  {cohort} report checkpoints/cohort/quickstart -o report.html
  {cohort} prep gsm8k --local_save_dir data/gsm8k

`{cohort} COMMAND --help` says more, and `{cohort} --version` gives the version."""

PREP_OVERVIEW = """\
usage: {cohort} prep NAME [--local_dataset_path RAW] --local_save_dir DIR

Convert a data set to train.parquet and test.parquet.

names:
{choices}

examples:
  {cohort} prep gsm8k --local_save_dir data/gsm8k
  {cohort} prep sharegpt --local_dataset_path chats.json --local_save_dir data

`{cohort} prep NAME --help` has each one's flags."""
