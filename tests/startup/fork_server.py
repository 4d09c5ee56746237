"""Start Python programs by forking a process that has imported torch and transformers. See tests/forked.py.

The process that a test or Ray started stays as a proxy. It passes on its arguments, environment, folder,
open files, network namespace and signals, and ends as the fork does. Cohort itself is not preloaded.
"""

import os
import sys
import zlib

# The libraries read these on import, so a server serves only the processes that agree with it on them.
_READ_ON_IMPORT = ("OMP_NUM_THREADS", "ATEN_CPU_CAPABILITY", "HF_HUB_OFFLINE", "FORK_SERVER_IMPORTS")
# In FORKED_PROGRAMS, the children that multiprocessing spawns.
SPAWNED = "--multiprocessing-fork"


def socket_name(environment):
    return str(zlib.crc32(repr([environment.get(name) for name in _READ_ON_IMPORT]).encode()))


def hand_over():
    """Become the proxy of a fork, if FORKED_PROGRAMS lists this program and a server suits it."""
    command = sys.orig_argv[1:]
    # By a module's name, a script's file name, or the last argument of `python -c`.
    first, *others = command or [""]
    program = "".join({"-m": others[:1], "-c": others[-1:]}.get(first, first)).rpartition("/")[2]
    address = f"{os.environ['FORK_SERVER']}/{socket_name(os.environ)}"
    if program in os.environ["FORKED_PROGRAMS"].split() and os.access(address, os.F_OK):
        try:
            _act_as_proxy(address, command)
        except Exception:
            # Python would carry on after an error in sitecustomize, and run the program a second time.
            sys.excepthook(*sys.exc_info())
            os._exit(1)


def _act_as_proxy(address, command):
    import pickle
    import signal
    import socket
    from contextlib import suppress

    forwarded = {signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
    ignored = {number for number in forwarded if signal.getsignal(number) == signal.SIG_IGN}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, forwarded)
    with os.scandir("/proc/self/fd") as entries:
        inherited = [int(entry.name) for entry in entries if os.get_inheritable(int(entry.name))]
    lifeline, _held_until_exit = os.pipe()
    files = [*inherited, lifeline, os.open("/proc/self/ns/net", os.O_RDONLY), os.open(".", os.O_RDONLY)]
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        socket.send_fds(server, [b"."], files)
        server.sendall(
            pickle.dumps((os.getpid(), command, dict(os.environ), sys.path, mask, ignored, inherited))
        )
        replies = server.makefile()
        pid = int(replies.readline())

        def forward(number, _frame):
            with suppress(ProcessLookupError):
                os.kill(pid, number)

        for number in forwarded:
            signal.signal(number, forward)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, forwarded)
        status = int(replies.readline())
    if status < 0:
        if -status in forwarded:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    os._exit(status)


def _preload():
    import gc
    import importlib

    gc.disable()
    import peft  # noqa: F401
    import torch._dynamo
    import torch.distributed.checkpoint
    import torch.distributed.fsdp  # noqa: F401
    from transformers import AutoModelForCausalLM, AutoProcessor, LlamaForCausalLM  # noqa: F401

    for name in os.environ.get("FORK_SERVER_IMPORTS", "").split():
        importlib.import_module(name)
    gc.freeze()
    gc.enable()


def _serve(listener):
    """Fork for each proxy until standard input closes. Returns only in a fork, with its connection."""
    import select
    import signal

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        connection, _ = listener.accept()
        if os.fork():
            connection.close()
            continue
        listener.close()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if not (pid := os.fork()):
            return connection
        try:
            connection.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        finally:
            os._exit(0)
    os._exit(0)


def _take_over(connection):
    """Take the proxy's place, and return its command line."""
    import ctypes
    import fcntl
    import pickle
    import signal
    import socket
    import tempfile
    from pathlib import Path

    import numpy as np
    import torch

    # Ray kills a worker's whole process group.
    os.setsid()
    received = socket.recv_fds(connection, 1, 64)[1]
    with connection.makefile("rb") as request:
        proxy, command, environment, sys.path[:], mask, ignored, numbers = pickle.load(request)
    Path(environment["FORK_SERVER"], f"fork-of-{proxy}").write_text(str(os.getpid()))
    # Out of the way of the numbers that the files are to get.
    received.append(connection.detach())
    moved = [fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, max(numbers) + 1) for file in received]
    for file in received:
        os.close(file)
    *files, lifeline, namespace, folder, reply = moved
    # A proxy cannot pass on SIGKILL, so the kernel sends one when the proxy's end of this pipe closes.
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    if not os.path.samestat(os.fstat(namespace), os.stat("/proc/self/ns/net")):  # noqa: PTH116
        assert ctypes.CDLL(None).setns(namespace, 0) == 0, "cannot enter the proxy's network namespace"
    os.chdir(folder)
    for file, number in zip(files, numbers, strict=True):
        os.dup2(file, number)
    for descriptor in (*files, namespace, folder):
        os.close(descriptor)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    np.random.seed()
    torch._dynamo.config.disable = environment.get("TORCH_COMPILE_DISABLE") == "1"
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in ignored:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    os.write(reply, b"%d\n" % os.getpid())
    os.close(reply)
    return command


def _run(command):
    import runpy
    from pathlib import Path

    if command[0] == "-m":
        sys.argv = command[1:]
        sys.path.insert(0, str(Path.cwd()))
        runpy.run_module(command[1], run_name="__main__", alter_sys=True)
    elif command[0] == "-c":
        sys.argv = ["-c", *command[2:]]
        sys.path.insert(0, "")
        exec(command[1], {"__name__": "__main__"})
    else:
        sys.argv = command
        sys.path.insert(0, str(Path(command[0]).parent))
        runpy.run_path(command[0], run_name="__main__")


def _exit(status):
    """Exit as Python does, but without taking the modules apart, which takes a second or more."""
    import atexit
    import threading
    from contextlib import suppress

    threading._shutdown()
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)


def main():
    import socket

    _preload()
    command = _take_over(_serve(socket.socket(fileno=int(sys.argv[1]))))
    try:
        _run(command)
    except SystemExit as ending:
        if not isinstance(ending.code, int | None):
            raise
        _exit(ending.code or 0)
    _exit(0)


if __name__ == "__main__":
    main()
