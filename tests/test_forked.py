"""A forked program behaves like one that started cold, as other tests rely on."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.forked import fork_of, forking
from tests.namespaces import wait_until

PROGRAM = """
import os, sys
print(os.getpid(), "torch" in sys.modules, os.getcwd(), os.environ["WORD"], *sys.argv[1:], flush=True)
sys.exit(int(input()))
"""


@pytest.fixture
def started(tmp_path):
    """The proxy, the fork's id, and the rest of what the fork printed."""
    (tmp_path / "program.py").write_text(PROGRAM)
    with subprocess.Popen(
        [sys.executable, "-m", "program", "argument"],
        cwd=tmp_path,
        env=forking(os.environ | {"WORD": "word"}, "program"),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as proxy:
        pid, *printed = proxy.stdout.readline().split()
        yield proxy, int(pid), printed


def test_a_fork_has_the_proxys_surroundings_and_its_exit_status_returns(started, tmp_path):
    proxy, pid, printed = started
    assert fork_of(proxy) == pid
    assert printed == ["True", str(tmp_path), "word", "argument"]
    proxy.communicate("75\n")
    assert proxy.returncode == 75


def test_a_fork_has_the_proxys_other_files_and_exits_in_pythons_order():
    reading, writing = os.pipe()
    code = f"""
import atexit, os, sys, threading
os.write({writing}, str("torch" in sys.modules).encode())
atexit.register(print, "handler", end="")
threading.Timer(0.2, print, ["thread"]).start()
"""
    environment = forking(os.environ | {"PYTHONUNBUFFERED": ""}, "last")
    with os.fdopen(reading) as received, os.fdopen(writing, "w"):
        command = [sys.executable, "-c", code, "last"]
        assert subprocess.check_output(command, env=environment, pass_fds=[writing]) == b"thread\nhandler"
        assert received.read(4) == "True"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_the_proxy_ends_the_fork(started, number):
    proxy, pid, _ = started
    proxy.send_signal(number)
    assert proxy.wait(30) == -number
    wait_until(lambda: not psutil.pid_exists(pid), 30, interval=0.01)
