"""Other processes for tests, without the seconds that each would spend on importing torch and transformers.

    subprocess.run([sys.executable, "-m", "trainer.check", ...], env=forking(os.environ, "trainer.check"))

Output, exit statuses and signals work as usual, also through a recipe. But the program is no descendant of
the process that was started, so a test of the process tree, or of what gets imported, needs a cold start.
FORK_SERVER_IMPORTS in the environment names more modules to import beforehand.
"""

import atexit
import os
import socket
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from tests.cases import ROOT
from tests.startup import fork_server

RAY_WORKER = "default_worker.py"
# vLLM runs this to inspect each model class that it has not seen.
VLLM_REGISTRY = "vllm.model_executor.models.registry"


@cache
def _sockets_folder():
    # Not under pytest's folder, since a socket needs a short path.
    return tempfile.TemporaryDirectory(prefix="fork")


def forking(environment, *programs):
    """Return a copy of `environment` in which these modules (`python -m`) and scripts start as forks."""
    folder = _sockets_folder().name
    address = Path(folder, fork_server.socket_name(environment))
    if not address.exists():
        _start_server(address, environment)
    path = [str(ROOT / "tests/startup"), environment.get("PYTHONPATH") or str(ROOT)]
    variables = {"FORK_SERVER": folder, "FORKED_PROGRAMS": " ".join(programs)}
    return {**environment, **variables, "PYTHONPATH": os.pathsep.join(path)}


def fork_of(proxy):
    """The id of a started program's fork, which leads a process group. None until there is one."""
    file = Path(_sockets_folder().name, f"fork-of-{proxy.pid}")
    return int(text) if file.exists() and (text := file.read_text()) else None


def _start_server(address, environment):
    """Proxies queue at the socket while the server imports. It ends when this process does."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(address))
        listener.listen()
        # Ray writes a worker's title over the command line, which must be long enough for it.
        command = [sys.executable, fork_server.__file__, str(listener.fileno()), " " * 200]
        server = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
    atexit.register(server.communicate)
