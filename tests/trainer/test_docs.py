"""The manual names only keys and files that exist, and the README's command trains."""

import json
import re
import shlex

import pytest

from cohort_cli.commands import COMMANDS
from data_prep import gsm8k
from tests.cases import ROOT
from trainer.config.keys import defaults, is_under
from trainer.config.verl_keys import NO_EFFECT, RENAMED, UNSUPPORTED
from trainer.main_ppo import main

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODULES = {"trainer.algorithms", *(command.module for command in COMMANDS.values())}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_keys_and_links_exist(page):
    text = page.read_text().replace("`A.", "`actor_rollout_ref.actor.")
    links = re.findall(r"\]\(([^)#]+)[^)]*\)", text)
    assert [link for link in links if "://" not in link and not (page.parent / link).exists()] == []

    known = [*defaults(), *NO_EFFECT, *UNSUPPORTED, *RENAMED]
    keys = re.findall(r"(?<![\w./])(?:data|actor_rollout_ref|reward|algorithm|trainer|eval)(?:\.\w+)+", text)
    keys = {key for key in keys if key not in MODULES and not key.endswith((".md", ".py"))}
    assert keys or page.name == "architecture.md"
    assert [key for key in keys if not any(is_under(key, k) or is_under(k, key) for k in known)] == []


def test_the_readmes_command_trains_on_a_small_copy_of_its_data(train, model_folder, tmp_path):
    rows = [{"question": f"What is {n} and 1?", "answer": f"Add.\n#### {n + 1}"} for n in range(20)]
    (tmp_path / "raw.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    gsm8k.main(["--local_dataset_path", "raw.jsonl", "--local_save_dir", "data/gsm8k"])
    command = re.search(r"python -m trainer\.main_ppo(.*?)```", PAGES[0].read_text(), re.S)[1]
    small = [
        f"actor_rollout_ref.model.path={model_folder()}",
        "data.max_response_length=4",
        "trainer.device=cpu",
    ]
    assert main([*shlex.split(command.replace("\\\n", "")), *small]) == 0
    assert (tmp_path / "checkpoints/verl_examples/gsm8k/final_model/model.safetensors").exists()
