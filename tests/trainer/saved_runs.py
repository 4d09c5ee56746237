"""Configs and checkpoints for testing the rules of saving and resuming without training."""

from omegaconf import OmegaConf

from tests.runs import long_form
from trainer.config.keys import ACTOR, MODEL, ROLLOUT, nest
from trainer.config.load import load
from trainer.setup.machine import fit_to_machine
from trainer.store import checkpoints
from trainer.store.checkpoints import Origin, Progress
from trainer.store.run_folder import config_text

ORIGIN = Origin(model="", prompts="")


def config_of(*overrides):
    given = {"data.train_files": "rows", f"{MODEL}.path": "model", f"{ROLLOUT}.n": 8, "trainer.device": "cpu"}
    given |= {"algorithm.adv_estimator": "grpo", "data.train_batch_size": 4}
    given |= {f"{ACTOR}.ppo_mini_batch_size": 4}
    dotted = OmegaConf.from_dotlist(list(map(long_form, overrides)))
    return fit_to_machine(load(OmegaConf.merge(nest(given), dotted)).config)


def write_checkpoint(run, step, config=None, *, is_automatic=False, **progress):
    """Write a checkpoint without weights, and return its folder."""
    text = config_text(config.model_dump()) if config else ""
    progress = Progress(step=step, **progress)
    checkpoints.write(run, progress, ORIGIN, text, lambda _: None, is_automatic=is_automatic)
    return checkpoints.folder_of(run, step)
