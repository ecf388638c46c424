"""A stand-in for `python` that forks from a server which has the frameworks imported already.

Importing them takes most of a short script's time. A script started this way still has a process of its own, with the
caller's arguments, environment, folder, open files and signals, and with this stand-in as its `sys.executable`.
"""

import json
import os
import signal
import socket
import sys

# Each server is forked once its modules, and those above it, are imported.
SERVERS = {
    "lightning-only": ("_sanity_callbacks_hook", "lightning"),
    "python": (
        "torch._dynamo", "torch.distributed.run", "torchmetrics", "skorch", "skorch.hf", "accelerate",
        "sklearn.datasets", "sanity_callbacks.lightning", "sanity_callbacks.skorch", "sanity_callbacks.rules",
        "transformers.trainer", "sanity_callbacks.transformers", "sanity_callbacks.loop.script",
    ),
}  # fmt: skip
MOST_FILES = 64


def inherited_files():
    """The streams, and the pipes that multiprocessing hands to a process that it spawns."""
    listed = os.listdir("/dev/fd")  # includes the listing's own, which is closed by now
    return [int(name) for name in listed if os.path.exists(f"/dev/fd/{name}")]


def ask(address, words):
    files = inherited_files()
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        socket.send_fds(server, [b"+"], files)
        server.sendall(json.dumps([words, dict(os.environ), os.getcwd(), files]).encode() + b"\n")
        answers = server.makefile()
        child = int(answers.readline())
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda number, frame: os.killpg(child, number))
        status = int(answers.readline())
    sys.exit(status if status >= 0 else 128 - status)


def start_servers(folder):
    import contextlib
    import gc
    import importlib

    listeners = {name: socket.create_server(f"{folder}/{name}.socket", family=socket.AF_UNIX) for name in SERVERS}
    print("listening", flush=True)
    os.environ["SANITY_CALLBACKS"] = "0"  # each script's own environment and folder decide what is attached
    sys.path.insert(1, os.path.abspath(f"{__file__}/../../.."))
    for name, modules in SERVERS.items():
        for module in modules:
            with contextlib.suppress(ImportError):
                importlib.import_module(module)
        gc.freeze()
        if not os.fork():
            serve(listeners[name], f"{folder}/python")
    os._exit(0)


def serve(listener, executable):
    import select

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:  # it ends with the tests
        with listener.accept()[0] as caller:
            if not os.fork():
                listener.close()
                supervise(caller, executable)
    os._exit(0)


def supervise(caller, executable):
    """Tell the caller how the script ended, or end it if the caller was killed."""
    import contextlib
    import itertools
    import multiprocessing
    import select

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    files = socket.recv_fds(caller, 1, MOST_FILES)[1]
    words, environment, folder, numbers = json.loads(caller.makefile().readline())
    if not (child := os.fork()):
        os.setsid()
        caller.close()
        renumber(files, numbers)
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(environment)
        sys.executable = executable
        multiprocessing.set_executable(executable)
        run(list(itertools.dropwhile({"-u", "-B"}.__contains__, words)))
    for file in files:
        os.close(file)
    with contextlib.suppress(OSError):
        caller.sendall(b"%d\n" % child)
        while not (ended := os.waitpid(child, os.WNOHANG))[0]:
            if select.select([caller], [], [], 0.01)[0]:
                os.killpg(child, signal.SIGKILL)
        caller.sendall(b"%d\n" % os.waitstatus_to_exitcode(ended[1]))
    os._exit(0)


def renumber(files, numbers):
    import fcntl

    out_of_the_way = [fcntl.fcntl(file, fcntl.F_DUPFD, max(numbers) + 1) for file in files]
    for file in files:
        os.close(file)
    for file, number in zip(out_of_the_way, numbers, strict=True):
        os.dup2(file, number)
        os.close(file)


def run(words):
    import atexit
    import runpy

    status = 0
    sys.path[:1] = [os.getcwd(), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    sys.modules["_sanity_callbacks_hook"].install()  # as Python would have at start-up, in this environment
    try:
        if words[0] == "-m":
            sys.argv = words[1:]
            runpy.run_module(words[1], run_name="__main__", alter_sys=True)
        elif words[0] == "-c":
            sys.argv = ["-c", *words[2:]]
            exec(words[1], {"__name__": "__main__"})
        else:
            sys.argv, sys.path[0] = words, os.path.dirname(os.path.realpath(words[0]))
            runpy.run_path(os.path.abspath(words[0]), run_name="__main__")
    except SystemExit as leaving:
        status = leaving.code if isinstance(leaving.code, int) else int(leaving.code is not None)
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
        status = 1
    atexit._run_exitfuncs()
    sys.stdout.flush(), sys.stderr.flush()
    os._exit(status)


if __name__ == "__main__":
    start_servers(sys.argv[2]) if sys.argv[1] == "serve" else ask(sys.argv[1], sys.argv[2:])
