"""recipes/slurm/ray_job.sbatch on a real SLURM."""

import shlex
import sys
import tempfile
from pathlib import Path

import pytest

from tests.cases import ROOT
from tests.cluster_runs import STEADY, TRAINER, assert_matches, gated_reward
from tests.local_slurm import local_slurm
from tests.namespaces import INTERFACE, wait_until
from trainer.store import checkpoints

pytestmark = pytest.mark.stack

# As verl's examples are written: no exec, and a pipe that hides the trainer's status.
VERL_STYLE = f"""
{shlex.join(TRAINER)} trainer.nnodes=$NNODES trainer.n_gpus_per_node=$NGPUS_PER_NODE "$@" 2>&1 | tee last.log
"""
SHOW_CLUSTER = """
"$PYTHON" -c 'import ray; ray.init(); print("CPUs:", [node["Resources"]["CPU"] for node in ray.nodes()])'
"""


@pytest.fixture(scope="module")
def one_node():
    with local_slurm(1) as slurm:
        yield slurm


@pytest.fixture(scope="module")
def two_nodes():
    with local_slurm(2) as slurm:
        yield slurm


class Job:
    def __init__(self, slurm, recipe, *arguments, **variables):
        self._slurm, self._scratch = slurm, tempfile.TemporaryDirectory(prefix="job")
        file = Path(tempfile.mkdtemp(prefix="my recipes ", dir="."), "run.sh")
        if recipe:
            file.write_text(recipe)
        variables = {"PYTHON": sys.executable, "RAY_TMPDIR": self._scratch.name, **variables}
        options = ["--parsable", f"--nodes={len(slurm.nodes)}", "--cpus-per-task=2"]
        script = ROOT / "recipes/slurm/ray_job.sbatch"
        self.number = slurm.run("sbatch", *options, script, file, *arguments, env=variables)

    def log(self):
        file = Path(f"slurm-{self.number}.out")
        return file.read_text() if file.exists() else ""

    def wait_for(self, condition):
        wait_until(lambda: condition() or self._slurm.is_idle(), 300, self.log, interval=0.2)
        assert condition(), self.log()

    def signal(self, *options):
        self._slurm.run("scancel", *options, self.number)

    def has_noted(self, name):
        return any(Path(self._scratch.name).glob(f"*/{name}"))

    def ending(self):
        """State, exit status and restarts, once the job has left no process and no temporary file."""
        wait_until(self._slurm.is_idle, 300, self.log, interval=0.5)
        wait_until(lambda: not self._slurm.leftovers(), 20, self._slurm.leftovers)
        assert list(Path(self._scratch.name).rglob("*")) == []
        self._scratch.cleanup()
        fields = self._slurm.job(self.number)
        return fields["JobState"], int(fields["ExitCode"].partition(":")[0]), int(fields["Restarts"])


def test_a_job_that_is_warned_saves_requeues_and_finishes(one_node, train, tmp_path):
    options, folder = [STEADY, gated_reward(train), "trainer.total_training_steps=3"], tmp_path / "my run"
    (tmp_path / "gate").touch()
    arguments = train.arguments(*options, f"trainer.default_local_dir='{folder}'")
    job = Job(one_node, VERL_STYLE, *arguments, NGPUS_PER_NODE="2")
    job.wait_for((tmp_path / "at_gate").exists)
    job.signal("--batch", "--signal=USR1")
    job.wait_for(lambda: job.has_noted("SIGUSR1"))
    (tmp_path / "gate").unlink()
    assert job.ending() == ("COMPLETED", 0, 1), job.log()
    log = job.log()
    assert "Saved step 1 and stopped, as SIGUSR1 asked" in log and "Resuming after step 1" in log
    assert log.count("2 workers on cpu") == 2 and "Traceback" not in log
    assert_matches(folder, train(*options))


def test_a_job_that_is_warned_while_it_starts_ends_and_is_not_requeued_for_ever(one_node, train):
    job = Job(one_node, VERL_STYLE, *train.arguments())
    job.wait_for(lambda: "start 1" in job.log())
    job.signal("--batch", "--signal=USR1")
    assert job.ending() == ("FAILED", 1, 0), job.log()
    assert "Trained nothing" in job.log() and "a longer --time" in job.log() and "Traceback" not in job.log()


def test_a_job_on_two_nodes_saves_when_sigterm_reaches_all_of_ray(two_nodes, train, tmp_path):
    """As at the start of a preemption's grace time. Cancelled afterwards, it must stay cancelled."""
    options, folder = [STEADY, gated_reward(train), "trainer.save_freq=9"], tmp_path / "run"
    (tmp_path / "gate").touch()
    arguments = train.arguments(*options, f"trainer.default_local_dir={folder}")
    job = Job(two_nodes, VERL_STYLE, *arguments)
    job.wait_for((tmp_path / "at_gate").exists)
    assert [len(node.workers()) for node in two_nodes.nodes] == [1, 1]
    job.signal("--signal=TERM")
    job.wait_for(lambda: job.has_noted("SIGTERM"))
    (tmp_path / "gate").unlink()
    wait_until(lambda: two_nodes.job(job.number)["JobState"] not in ("RUNNING", "COMPLETING"), 120, job.log)
    assert two_nodes.job(job.number)["JobState"] == "PENDING", job.log()
    job.signal()
    assert job.ending()[::2] == ("CANCELLED", 1)
    assert checkpoints.steps_in(folder) == [1] and "as SIGTERM asked" in job.log()
    assert_matches(train(*options, folder=folder).folder, train(*options))


def test_jobs_share_a_node_and_one_that_fails_or_is_cancelled_is_not_requeued(one_node, train):
    """One answers scancel as the trainer does, and one as a trainer in a long step."""
    waiting = f"{SHOW_CLUSTER} while true; do sleep 0.1; done"
    cancelled = Job(one_node, f"trap 'exit 75' TERM; {waiting}")
    deaf = Job(one_node, f"trap '' TERM; {waiting}")
    failed = Job(one_node, SHOW_CLUSTER + VERL_STYLE, *train.arguments("trainer.sed=1"))
    failed.wait_for(lambda: "trainer.seed" in failed.log())
    for job in (cancelled, deaf):
        job.wait_for(lambda job=job: "CPUs:" in job.log())
        job.signal()
    assert failed.ending() == ("FAILED", 1, 0), failed.log()
    assert cancelled.ending()[::2] == deaf.ending()[::2] == ("CANCELLED", 0)
    assert all("CPUs: [2.0]" in job.log() for job in (failed, cancelled, deaf))


def test_ray_uses_the_named_interface_and_answers_only_to_its_token(two_nodes, train):
    recipe = """
    echo $NNODES x $NGPUS_PER_NODE at $RAY_ADDRESS
    ask() { "$PYTHON" -m ray.scripts.scripts status >/dev/null 2>&1 && echo answered || echo refused; }
    echo With the token: $(ask), with another: $(RAY_AUTH_TOKEN=another ask)
    """
    job = Job(two_nodes, recipe, RAY_NETWORK_INTERFACE=INTERFACE)
    assert job.ending() == ("COMPLETED", 0, 0), job.log()
    assert "Ray's nodes: 10.77.0.1 10.77.0.2" in job.log() and "2 x 1 at 10.77.0.1:" in job.log()
    assert "With the token: answered, with another: refused" in job.log()


@pytest.mark.parametrize(
    ("recipe", "variables", "words"),
    [
        (None, {}, "There is no recipe"),
        ("echo ran", {"NGPUS_PER_NODE": "3"}, "Raise sbatch's --cpus-per-task"),
        ("echo ran", {"RAY_NETWORK_INTERFACE": "ib9"}, "n0 has no IPv4 address on ib9"),
        ("echo ran", {"RAY_START_TIMEOUT": "1"}, "Waited 1 s in vain"),
    ],
    ids=["recipe", "cpus", "interface", "time-out"],
)
def test_a_job_that_cannot_start_says_why(two_nodes, train, recipe, variables, words):
    job = Job(two_nodes, recipe, **variables)
    assert job.ending() == ("FAILED", 1, 0), job.log()
    assert words in job.log() and "ran" not in job.log().split()


def test_a_requeued_job_does_not_start_anew(train, monkeypatch):
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert "again with trainer.resume_mode=auto" in train.refused("trainer.resume_mode=disable")
