"""Time limits, crashes, signals and clean-up of the processes that run rewards."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from reward.errors import RewardError
from reward.processes.worker_process import WorkerProcess
from reward.rules.source import RuleSource
from tests.cases import ROOT
from tests.reward.examples import make_samples, values

# Runs each response as code, which may call the helpers.
RUNNER = """
import asyncio, ctypes, os, pathlib, re, resource, subprocess, time
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
folder = pathlib.Path(__file__).parent

def leave_orphan():
    command = "sleep 600 >/dev/null 2>&1 & echo $!"
    orphan = subprocess.check_output(command, shell=True, start_new_session=True)
    (folder / "new").write_text(f"{os.getppid()} {os.getpid()} {int(orphan)}")
    (folder / "new").rename(folder / "pids")

def spin():
    re.match("(a|aa)+$", "a" * 99 + "b")  # In native code, holding the interpreter's lock.

def wait_for(name):
    while not (folder / name).exists():
        time.sleep(0.01)

def compute_score(solution_str, **_):
    exec(solution_str)
    return {"score": 1, "pid": os.getpid()}
"""
ASYNC_RUNNER = RUNNER.replace("def compute_score", "async def compute_score").replace(
    "exec(solution_str)", "await asyncio.sleep(600 if solution_str == 'wait' else 0.05); exec(solution_str)"
)
DIED_IDLE = r"compute_score.* died between calls \(killed by SIGKILL\)"
DRIVER = """
import signal, sys
from reward.functions.source import FunctionReward
from tests.reward.examples import make_samples
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda *_: None)
reward = FunctionReward(sys.argv[1], "compute_score", {}, batched=False, num_workers=1, timeout=600)
print(reward.score(make_samples(sys.argv[2]), fail_fast=True)[0].value)
"""


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def recorded_pids(folder):
    eventually((folder / "pids").exists)
    return list(map(int, (folder / "pids").read_text().split()))


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture
def driver(tmp_path, cleanup):
    def start(response):
        (tmp_path / "runner.py").write_text(RUNNER)
        command = [sys.executable, "-c", DRIVER, tmp_path / "runner.py", response]
        process = subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, start_new_session=True)
        cleanup.enter_context(process)
        cleanup.callback(process.kill)
        return process

    return start


def test_the_time_limit_ends_native_code_and_its_children_and_frees_the_worker(load, tmp_path):
    results = load(RUNNER, timeout=1).score(make_samples("", "leave_orphan(); spin()", ""))
    assert values(results) == [1, None, 1]
    assert "compute_score" in results[1].message
    assert "row 2: it took longer than reward.timeout=1 seconds" in results[1].message
    assert not any(map(is_alive, recorded_pids(tmp_path)))


@pytest.mark.parametrize("source", [RUNNER, ASYNC_RUNNER], ids=["plain", "async"])
def test_a_crash_fails_only_the_call_that_caused_it(load, source):
    results = load(source).score(make_samples("", "ctypes.string_at(0)", "os._exit(0)", ""))
    assert values(results) == [1, None, None, 1]
    assert "row 2: its process crashed (killed by SIGSEGV)" in results[1].message
    assert "row 3: its process crashed (exit status 0)" in results[2].message


@pytest.mark.parametrize("hang", ["wait", "spin()"])
def test_an_async_call_that_hangs_fails_alone(load, hang):
    # The last is more than a socket holds, and must not stall the driver while the worker cannot read.
    results = load(ASYNC_RUNNER, timeout=0.6).score(make_samples(hang, "", "#" * 2**20))
    assert values(results) == [None, 1, 1]


@pytest.mark.parametrize(("limit", "num_workers"), [(100, 1), (100, 3), (2, 8), (5, 4)])
def test_async_calls_reach_their_limit_even_in_threads_and_never_pass_it(load, tmp_path, limit, num_workers):
    (tmp_path / "running").mkdir()
    source = """
        import asyncio, pathlib, time
        running = pathlib.Path(__file__).with_name("running")

        def judge(name, size):
            (running / name).touch()
            most = 0
            while (most := max(most, len(list(running.iterdir())))) < size:
                if running.with_name("full").exists():
                    break
                time.sleep(0.1)
            running.with_name("full").touch()
            time.sleep(0.05)
            (running / name).unlink()
            return most

        async def compute_score(solution_str, size, **_):
            return await asyncio.to_thread(judge, solution_str, size)
    """
    children = len(psutil.Process().children())
    reward = load(source, num_workers=num_workers, limit=limit, size=limit)
    assert max(values(reward.score(make_samples(*map(str, range(limit + 9))), fail_fast=True))) == limit
    assert len(psutil.Process().children()) - children <= min(limit, num_workers)


def test_each_async_call_has_room_for_its_connections(load):
    source = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        async def compute_score(**_):
            return len([open(__file__) for _ in range(200)])
    """
    assert values(load(source, limit=200).score(make_samples("a"))) == [200]


@pytest.mark.parametrize(
    ("limit", "wait"),
    [
        (1, "await asyncio.sleep(0.4)"),
        (3, "time.sleep(0.4)"),
        (3, "async with one: await asyncio.sleep(0.4)"),
    ],
    ids=["for a slot", "for the loop", "for the function's own lock"],
)
def test_waiting_is_not_counted_against_an_async_call(load, limit, wait):
    source = f"""
        import asyncio, time
        one = asyncio.Lock()
        async def compute_score(**_):
            {wait}
            return 1
    """
    assert values(load(source, limit=limit, timeout=1).score(make_samples(*"abc"))) == [1, 1, 1]


def test_the_first_failure_ends_the_other_calls(load, tmp_path):
    reward = load(RUNNER, num_workers=2, timeout=600)
    with pytest.raises(RewardError, match="row 2: ZeroDivisionError"):
        reward.score(
            make_samples("leave_orphan(); spin()", "wait_for('pids'); 1 / 0", "spin()"), fail_fast=True
        )
    assert not any(map(is_alive, recorded_pids(tmp_path)))
    assert values(reward.score(make_samples("", ""))) == [1, 1]


def test_workers_start_as_needed_and_hold_nothing_after_closing(load):
    me = psutil.Process()
    children, files = len(me.children()), me.num_fds()
    reward = load(RUNNER, num_workers=8)
    assert len({reward.score(make_samples(""))[0].parts["pid"] for _ in range(50)}) == 1
    together = reward.score(make_samples("wait_for('met')", "(folder / 'met').touch()"))
    assert len({score.parts["pid"] for score in together}) == len(me.children()) - children == 2
    reward.close()
    assert len(me.children()) == children
    assert me.num_fds() <= files


def test_a_worker_that_dies_while_idle_costs_no_score(load, tmp_path):
    reward = load(RUNNER)
    reward.score(make_samples("leave_orphan()"))
    keeper, worker, _ = recorded_pids(tmp_path)
    os.kill(worker, signal.SIGKILL)
    eventually(lambda: not is_alive(keeper))
    with pytest.warns(UserWarning, match=DIED_IDLE):
        assert values(reward.score(make_samples(""))) == [1]


def test_a_worker_without_its_keeper_is_replaced(load, tmp_path):
    reward = load(RUNNER)
    reward.score(make_samples("(folder / 'pids').write_text(f'{os.getppid()} {os.getpid()}')"))
    keeper, worker = recorded_pids(tmp_path)
    os.kill(keeper, signal.SIGKILL)
    os.waitid(os.P_PID, keeper, os.WEXITED | os.WNOWAIT)
    with pytest.warns(UserWarning, match=DIED_IDLE):
        assert reward.score(make_samples(""))[0].parts["pid"] != worker
    eventually(lambda: not is_alive(worker))


@pytest.mark.parametrize("source", [RUNNER, ASYNC_RUNNER], ids=["plain", "async"])
def test_a_call_handed_to_a_dead_worker_is_not_blamed_for_its_death(load, tmp_path, monkeypatch, source):
    reward = load(source)
    reward.score(make_samples("leave_orphan()"))
    keeper, worker, _ = recorded_pids(tmp_path)
    # The keeper is held up until the call is on its way, so the driver cannot know of the death.
    os.kill(keeper, signal.SIGSTOP)
    os.kill(worker, signal.SIGKILL)
    post = WorkerProcess.post

    def post_then_release(process, message):
        monkeypatch.setattr(WorkerProcess, "post", post)
        post(process, message)
        os.kill(keeper, signal.SIGCONT)

    monkeypatch.setattr(WorkerProcess, "post", post_then_release)
    with pytest.warns(UserWarning, match=DIED_IDLE):
        assert values(reward.score(make_samples(""))) == [1]


@pytest.mark.parametrize("source", [RUNNER, ASYNC_RUNNER], ids=["plain", "async"])
def test_a_call_that_crashed_its_worker_does_not_run_again(load, tmp_path, source):
    reward = load(source)
    reward.score(make_samples(""))
    crash = "print('ran', file=open(folder / 'log', 'a'), flush=True); os._exit(3)"
    assert values(reward.score(make_samples(crash))) == [None]
    assert (tmp_path / "log").read_text() == "ran\n"


def test_a_call_that_no_worker_survives_receiving_fails(load):
    source = f"{RUNNER}\nimport pickle\npickle.loads = lambda _: os._exit(4)"
    with pytest.warns(UserWarning, match="died between calls"):
        assert "its process crashed (exit status 4)" in load(source).score(make_samples(""))[0].message


@pytest.mark.parametrize(("define", "pause"), [("def", "time.sleep"), ("async def", "await asyncio.sleep")])
def test_scores_do_not_depend_on_the_workers_or_the_order(load, define, pause):
    source = f"""
        import asyncio, random, time
        OFFSET = random.random()
        {define} compute_score(solution_str, **_):
            first = random.random()
            {pause}(first / 20)
            return OFFSET + first + random.random() + hash(solution_str) % 1000
    """
    samples = make_samples(*"abcdefghijkl")
    alone = values(load(source).score(samples))
    assert values(load(source, num_workers=3).score(samples[::-1])) == alone[::-1]
    assert len(set(alone)) == len(samples)


def test_another_thread_may_score_and_is_stopped_by_close(load, tmp_path):
    reward = load(RUNNER, timeout=600)
    with ThreadPoolExecutor(1) as thread:
        assert values(thread.submit(reward.score, make_samples("os._exit(1)", "")).result()) == [None, 1]
    with ThreadPoolExecutor(1) as thread:
        scoring = thread.submit(reward.score, make_samples("leave_orphan(); spin()"))
        pids = recorded_pids(tmp_path)
        reward.close()
        with pytest.raises(RewardError, match="closed"):
            scoring.result()
    assert not any(map(is_alive, pids))


def test_nothing_outlives_a_killed_driver(driver, tmp_path):
    process = driver("leave_orphan(); spin()")
    pids = recorded_pids(tmp_path)
    assert all(map(is_alive, pids))
    process.kill()
    eventually(lambda: not any(map(is_alive, pids)))


def test_a_schedulers_signals_leave_scoring_alone_and_nothing_outlives_the_driver(driver, tmp_path):
    process = driver("leave_orphan(); wait_for('sent')")
    pids = recorded_pids(tmp_path)
    for number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT):
        os.killpg(process.pid, number)
        for pid in pids[:2]:
            os.kill(pid, number)
    (tmp_path / "sent").touch()
    assert process.communicate(timeout=60)[0] == b"1.0\n"
    assert not any(map(is_alive, pids))


def test_a_replaced_process_runs_the_text_that_the_run_started_with(load, tmp_path):
    (tmp_path / "weights.py").write_text("UNIT = 1")
    source = load("""
        import os, weights
        def compute_score(solution_str, **_):
            return os._exit(1) if solution_str == "crash" else 2 * weights.UNIT
    """)
    (tmp_path / "weights.py").write_text("UNIT = 100")
    (tmp_path / "reward.py").write_text("def compute_score(**_): return -1")
    assert values(source.score(make_samples("a", "crash", "b"))) == [2, None, 2]
    (tmp_path / "reward.py").unlink()
    assert values(source.score(make_samples("crash", "b"))) == [None, 2]


RULE = """
import os, time
from reward.errors import RewardError
from reward.records import Score

class Rule:
    name = "built-in rule slow"
    def __init__(self, load_seconds):
        self.load_seconds = load_seconds
    def load_libraries(self):
        time.sleep(self.load_seconds)
    def needs_time_limit(self, data_row):
        return data_row.data_source == "library"
    def score(self, samples):
        texts = [sample.text or sample.data_row.ground_truth for sample in samples]
        return [Score(eval(text), {"pid": os.getpid()}) for text in texts]

def recurse():
    return recurse()

def crash_once(mark):
    if not os.path.exists(mark):
        os.mkdir(mark)
        os._exit(1)
    return 1

def refuse():
    raise RewardError("a bad row")
"""


@pytest.fixture
def rule_source(tmp_path, monkeypatch, cleanup):
    """Its rule runs each response as code, and an empty one's ground truth."""
    (tmp_path / "slow_rule.py").write_text(RULE)
    monkeypatch.syspath_prepend(tmp_path)
    from slow_rule import Rule

    def rule_source(timeout, load_seconds=0):
        source = RuleSource(Rule(load_seconds), num_workers=1, timeout=timeout)
        cleanup.callback(source.close)
        return source

    return rule_source


def test_a_response_that_exhausts_a_rule_is_wrong_and_counted(rule_source, tmp_path):
    texts = ["len(bytes(2**31))", "recurse()", "os.abort()", f"crash_once({str(tmp_path / 'mark')!r})", "2"]
    results = rule_source(60).score(make_samples(*texts, data_source="library", truth="-1"), fail_fast=True)
    assert values(results) == [-1, -1, -1, 1, 2]
    assert [result.parts["rule_exhausted"] for result in results] == [1, 1, 1, 0, 0]


def test_a_rule_that_cannot_grade_even_an_empty_response_has_failed(rule_source):
    (failure,) = rule_source(60).score(make_samples("recurse()", data_source="library", truth="recurse()"))
    assert "rule slow failed on a response to train.jsonl row 1: RecursionError" in failure.message


def test_only_rules_that_need_the_time_limit_leave_this_process(rule_source):
    source = rule_source(0.5, load_seconds=0.7)
    children = len(psutil.Process().children())
    assert source.score(make_samples("1"))[0].parts["pid"] == os.getpid()
    assert len(psutil.Process().children()) == children

    results = source.score(
        make_samples("time.sleep(600)", "2", "1 / 0", data_source="library", truth="0") + make_samples("4")
    )
    assert values(results) == [0, 2, None, 4] and results[0].parts["rule_exhausted"] == 1
    assert "row 3: ZeroDivisionError" in results[2].message
    assert results[1].parts["pid"] != os.getpid() == results[3].parts["pid"]
    with pytest.raises(RewardError, match="a bad row"):
        source.score(make_samples("refuse()", data_source="library"))
