"""The product as users start it: installed, from another folder, and through a recipe."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest
from jupyter_client import KernelManager
from transformers import AutoModelForSequenceClassification

from data_prep import hh_rlhf
from tests.cases import ROOT
from tests.forked import forking
from tests.runs import read_lines, write_rows
from tests.tiny import save_tiny_model

PACKAGES = ("cohort_rl", "conf", "data_prep", "reward", "trainer", "workers")
RECIPE = ROOT / "recipes" / "run_smollm2_135m_hh_cpu.sh"


def execute(command, folder, **environment):
    return subprocess.run(
        list(map(str, command)),
        cwd=folder,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    left_out = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "checkpoints", "wandb")
    # A copy, since building leaves files beside the source.
    for name in (*PACKAGES, "benchmarks", "recipes", "tests"):
        shutil.copytree(ROOT / name, folder / "source" / name, ignore=left_out)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder / "source")
    built = execute(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", folder, "source"], folder
    )
    assert built.returncode == 0, built.stderr
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_the_product_and_nothing_else(wheel):
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    files = (file for package in PACKAGES for file in (ROOT / package).rglob("*"))
    assert packed == {
        file.relative_to(ROOT).as_posix()
        for file in files
        if file.suffix in (".py", ".yaml", ".html", ".css", ".js", ".cpp", ".h")
    }


def test_the_wheel_installs_the_command(wheel):
    packed = zipfile.ZipFile(wheel)
    (entry_points,) = (name for name in packed.namelist() if name.endswith("/entry_points.txt"))
    assert packed.read(entry_points).decode().split() == [
        "[console_scripts]",
        "cohort",
        "=",
        "cohort_rl:main",
    ]


def test_the_wheel_trains_from_another_folder_without_the_optional_libraries(wheel, tmp_path, model_folder):
    site, work = tmp_path / "site", tmp_path / "work"
    zipfile.ZipFile(wheel).extractall(site)
    (site / "sitecustomize.py").write_text(
        "import sys\nsys.modules.update(ray=None, vllm=None, flash_attn=None, wandb=None, tensorboard=None)\n"
    )
    (work / "conf").mkdir(parents=True)
    (work / "conf/ppo_trainer.yaml").write_text("not: ours\n")
    (work / "where.py").write_text(
        "import trainer\ndef compute_score(solution_str, **_):\n"
        "    return {'score': len(solution_str), 'package': trainer.__file__}\n"
    )
    overrides = [
        f"actor_rollout_ref.model.path={model_folder()}",
        "data.max_prompt_length=256",
        "data.max_response_length=4",
        "reward.custom_reward_function.path=where.py",
        "trainer.total_training_steps=2",
        "trainer.rollout_data_dir=dumps",
    ]
    command = [sys.executable, "-m", "trainer.main_ppo", "--config-name", "quickstart", *overrides]
    run = execute(command, work, PYTHONPATH=str(site))
    assert run.returncode == 0, run.stderr
    assert read_lines(work / "dumps/2.jsonl")[0]["package"] == str(site / "trainer/__init__.py")
    assert (work / "checkpoints/cohort/quickstart/final_model/model.safetensors").exists()
    assert not (work / "outputs").exists()


def test_the_page_for_trls_users_trains_in_a_notebook_from_the_wheel(wheel, tmp_path, model_folder):
    example = re.findall(r"```python\n(.*?)```", (ROOT / "docs/trl.md").read_text(), re.S)[1]
    assert len(example.splitlines()) <= 15
    site, work = tmp_path / "site", tmp_path / "work"
    zipfile.ZipFile(wheel).extractall(site)
    # Both libraries take a folder before a hub name.
    shutil.copytree(model_folder(), work / "Qwen/Qwen2.5-0.5B-Instruct")
    (work / "trl-lib/DeepMath-103K").mkdir(parents=True)
    solutions = ["$1$", "Yes", "$3$", "$4$"]
    rows = [{"prompt": [{"role": "user", "content": f"Say {s}."}], "solution": s} for s in solutions]
    write_rows(work / "trl-lib/DeepMath-103K/train.jsonl", rows)
    environment = os.environ | {"PYTHONPATH": str(site), "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    closure = "lambda completions, solution: [bonus] * len(solution)"
    cells = [
        example,
        "import json; print(json.dumps([cohort_rl.__file__, str(result.model_path), result.metrics]))",
        "bonus, settings['data.max_response_length'] = 3, 2\n"
        f"cohort_rl.train(settings, train_data=dataset, reward={closure})",
    ]
    training, printed, again = run_cells(cells, work, forking(environment, "driver_main.py"))

    file, model, metrics = json.loads("".join(message["text"] for message in printed))
    assert file == str(site / "cohort_rl/__init__.py") and Path(model, "model.safetensors").exists()
    # TRL's reward returns None for the solution that is no formula.
    assert sorted(step["rollout/unscored_responses"] for step in metrics) == [0, 8]
    bars = [m["data"]["text/html"] for m in training if "<progress" in m.get("data", {}).get("text/html", "")]
    assert [re.search(r'value="(\d)" max="2"', bar)[1] for bar in bars] == ["0", "1", "2"]
    assert "step:2 - critic/score/mean:3 " in "".join(message.get("text", "") for message in again)


def run_cells(cells, folder, environment):
    """Return each cell's outputs, from a real Jupyter kernel."""
    kernel = KernelManager(transport="ipc", connection_file=str(folder / "kernel.json"))
    # A socket needs a short path.
    with tempfile.TemporaryDirectory() as sockets:
        kernel.ip = f"{sockets}/kernel"
        kernel.start_kernel(cwd=str(folder), env=environment | {"IPYTHONDIR": sockets})
        client, outputs = kernel.blocking_client(), []
        try:
            client.start_channels()
            client.wait_for_ready(120)
            for cell in cells:
                messages = []
                reply = client.execute_interactive(cell, timeout=300, output_hook=messages.append)["content"]
                assert reply["status"] == "ok", reply["evalue"]
                outputs.append([m["content"] for m in messages if m["content"].keys() & {"text", "data"}])
        finally:
            client.stop_channels()
            kernel.shutdown_kernel(now=True)
    return outputs


def test_the_recipe_trains_on_prepared_dialogues_under_an_awkward_path(tmp_path, model_folder):
    folder = tmp_path / "my data, (v2)"
    folder.mkdir()
    dialogues = [f"\n\nHuman: Question {index}?\n\nAssistant: Answer." for index in range(12)]
    (folder / "raw.jsonl").write_text(
        "".join(json.dumps({"chosen": d, "rejected": d}) + "\n" for d in dialogues)
    )
    hh_rlhf.main(["--local_dataset_path", str(folder / "raw.jsonl"), "--local_save_dir", str(folder)])
    reward_model = save_tiny_model(folder / "rm", auto_class=AutoModelForSequenceClassification, num_labels=1)
    run = execute(
        ["bash", RECIPE, "trainer.total_training_steps=2"],
        tmp_path,
        PYTHON=sys.executable,
        PYTHONPATH=os.pathsep.join([str(ROOT), *sys.path]),
        DATA_DIR=str(folder / "rl"),
        MODEL_PATH=model_folder(),
        REWARD_MODEL_PATH=reward_model,
        REWARD_LABEL="",
    )
    assert (run.returncode, run.stderr) == (0, "")
    metrics = read_lines(tmp_path / "checkpoints/cohort/smollm2_135m_hh_cpu/metrics.jsonl")
    assert [step["step"] for step in metrics] == [0, 1, 2]
    assert any(name.endswith("/reward/mean@8") for name in metrics[2])


@pytest.mark.parametrize(("mistake", "words"), [("trainer.sed=1", "trainer.seed?"), ("a=[1", "override")])
def test_a_mistake_fails_the_recipe_without_a_traceback(tmp_path, mistake, words):
    environment = forking(os.environ | {"PYTHON": sys.executable}, "trainer.main_ppo")
    run = execute(["bash", RECIPE, mistake], tmp_path, **environment)
    assert run.returncode == 1
    assert words in run.stderr and "Traceback" not in run.stderr and len(run.stderr) < 500
