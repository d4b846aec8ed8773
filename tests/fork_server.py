"""A server that imports the libraries once, and then runs Python commands in forks.

Most of a small launch is the import of torch and DeepSpeed, in the launcher and again in each rank. So such a
process hands its command to this server as it starts, and stays as a stand-in (`hand_over`):

    stand-in  -- command, environment, stdin, stdout, stderr, signals -->  server -- forks -->  command
              <--------------------- exit status -----------------------

The command ends when its stand-in does. The server ends when its own stdin closes. A stand-in must
start quickly, so what only the others need is imported in their functions.

`fork_server.py ADDRESS ARGUMENTS...` is a stand-in for `python ARGUMENTS...`.
"""

import json
import os
import select
import signal
import socket
import sys

VARIABLE = "TEST_FORK_SERVER"
_FIXED_AT_IMPORT = "PYTHONPATH", "DS_ACCELERATOR"
_MESSAGE_BYTES = 2**20


def start(preload, environment):
    """Start a server that first calls `preload`, given as `module:function`. Returns its `VARIABLE`."""
    import atexit
    import shutil
    import subprocess
    import tempfile
    import time
    from pathlib import Path

    folder = tempfile.mkdtemp(prefix="dsbatch-tests-")
    atexit.register(shutil.rmtree, folder)
    path = Path(folder, "socket")
    command = [sys.executable, "-c", "from tests.fork_server import serve; serve()", path, preload]
    server = subprocess.Popen(command, env=environment, cwd=Path(__file__).parents[1], stdin=subprocess.PIPE)
    atexit.register(server.communicate)
    while not path.exists():
        assert server.poll() is None
        time.sleep(0.01)
    return _address(str(path), environment)


def _address(path, environment):
    return json.dumps([path, [environment.get(name) for name in _FIXED_AT_IMPORT]])


def hand_over(address, arguments):
    """Have the server run `python ARGUMENTS`, and exit as that does. It returns if the server cannot."""
    path, _ = json.loads(address)
    if arguments[:1] == ["-u"]:
        arguments = arguments[1:]
    is_script_or_module = bool(arguments) and (arguments[0] == "-m" or not arguments[0].startswith("-"))
    if not is_script_or_module or address != _address(path, os.environ):
        return
    server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    server.connect(path)
    command = {"arguments": arguments, "folder": os.getcwd(), "environment": dict(os.environ)}  # noqa: PTH109
    socket.send_fds(server, [json.dumps(command).encode()], [0, 1, 2])
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: server.send(bytes([number])))
    status = int(server.recv(16) or 1)
    if status < 0:
        if status != -signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


def serve():
    import gc
    import pkgutil
    import weakref

    path, preload = sys.argv[1:]
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(path + ".new")
    listener.listen()
    os.rename(path + ".new", path)  # noqa: PTH104
    gc.disable()
    pkgutil.resolve_name(preload)()
    for finalizer in list(weakref.finalize._registry):  # Or each fork would unregister torch's operators.
        finalizer.atexit = False
    gc.freeze()
    gc.enable()
    if (emulation := _emulation()) is not None:
        emulation.allow_fork()
    # With more ranks than cores, a gloo thread that wakes up spins on the lock of the one that it displaced.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    commands = []
    while True:
        watched = [end for command in commands for end in (command.stand_in, command.has_ended)]
        ready = select.select([listener, sys.stdin, *watched], [], [])[0]
        if sys.stdin in ready:
            break
        for command in list(commands):
            if command.has_ended in ready:
                commands.remove(command)
                command.report()
            elif command.stand_in in ready:
                command.pass_on_signal()
        if listener in ready:
            commands.append(_Command(listener, commands))
    for command in commands:
        os.kill(command.pid, signal.SIGKILL)
    os._exit(0)


class _Command:
    """The fork that runs the command of the next stand-in."""

    def __init__(self, listener, others):
        self.stand_in = listener.accept()[0]
        message, streams, _, _ = socket.recv_fds(self.stand_in, _MESSAGE_BYTES, 3)
        self.pid = os.fork()
        if not self.pid:
            try:
                listener.close()
                self.stand_in.close()
                for other in others:
                    other.close()
                os.setsid()
                for number, stream in enumerate(streams):
                    os.dup2(stream, number)
                    os.close(stream)
                os._exit(_run(**json.loads(message)))
            finally:
                os._exit(1)
        for stream in streams:
            os.close(stream)
        self.has_ended = os.pidfd_open(self.pid)

    def pass_on_signal(self):
        try:
            number = ord(self.stand_in.recv(1) or bytes([signal.SIGKILL]))
        except OSError:
            number = signal.SIGKILL
        os.kill(self.pid, number)

    def report(self):
        from contextlib import suppress

        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        with suppress(OSError):  # The stand-in may have been killed.
            self.stand_in.send(str(status).encode())
        self.close()

    def close(self):
        self.stand_in.close()
        os.close(self.has_ended)


def _emulation():
    return getattr(sys.modules.get("tests.emulated_gpu.runtime"), "current", None)


def _reopened(stream):
    return open(stream.fileno(), "w", buffering=1, errors=stream.errors, closefd=False)


def _run(arguments, folder, environment):
    """Do what the interpreter would, apart from its slow shutdown. Returns the exit status."""
    import atexit
    import runpy
    import threading
    import traceback

    # The server's streams may be of another kind, such as a file where this is a pipe.
    sys.stdout = sys.__stdout__ = _reopened(sys.stdout)
    sys.stderr = sys.__stderr__ = _reopened(sys.stderr)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    if "OMP_NUM_THREADS" in environment and "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(int(environment["OMP_NUM_THREADS"]))
    if (emulation := _emulation()) is not None:
        vars(emulation.machine).update(vars(emulation.machine.inherited()))
    status = 0
    try:
        if arguments[0] == "-m":
            sys.argv = arguments[1:]
            sys.path[0] = folder
            runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv = arguments
            sys.path[0] = os.path.dirname(os.path.abspath(arguments[0]))  # noqa: PTH100, PTH120
            runpy.run_path(arguments[0], run_name="__main__")
    except SystemExit as error:
        status = error.code or 0
        if not isinstance(status, int):
            print(status, file=sys.stderr)
            status = 1
    except BaseException:
        traceback.print_exc()
        status = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    return status


if __name__ == "__main__":
    hand_over(sys.argv[1], sys.argv[2:])
    os.execv(sys.executable, [sys.executable, *sys.argv[2:]])
