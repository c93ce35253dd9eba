"""A subprocess for pycolmap, whose OpenMP runtime conflicts with torch's on macOS and Windows.

Functions that run in it import pycolmap lazily, and their modules must not import torch.

Requests and replies are pickled over the standard streams of a plain `subprocess.Popen`, because process pools are
built on `multiprocessing`, which forbids children of a daemonic process such as a DataLoader worker. The standard pools
also run the caller's script again. loky does not, but it waits for a running call at interpreter exit, and prints to
the caller's stderr: a traceback on Ctrl-C during start-up or when a forked child exits, and a resource tracker warning
when the caller is killed.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

from wamcli.errors import InputError

_PARENT_POLL_SECONDS = 0.2


class SubprocessRunner:
    """Runs picklable functions, one at a time, in a subprocess that starts at construction and exits with its parent.

    The subprocess's stdout and stderr go to the parent's stderr if `verbose`, and are discarded otherwise.
    `name` identifies the subprocess in error messages.
    """

    def __init__(self, verbose: bool = False, name: str = "COLMAP") -> None:
        self._verbose, self._name, self._owner_pid = verbose, name, os.getpid()
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = self._start_process()

    def _start_process(self) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(self._owner_pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if self._verbose else subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        )

    def check_not_forked(self) -> None:
        """Raise RuntimeError in a forked child, which inherits the pipes and could read its parent's replies."""
        if os.getpid() != self._owner_pid:
            raise RuntimeError(f"this object was created in process {self._owner_pid}, and cannot be used after a fork")

    def call[**Arguments, Result](
        self, function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        """Return `function(*args, **kwargs)` from the subprocess, or raise its exception. A crash raises InputError.

        After a crash or an interrupt, the next call starts a new subprocess.
        """
        self.check_not_forked()
        request = pickle.dumps((function, args, kwargs))
        with self._lock:
            process = self._process = self._process or self._start_process()
            assert process.stdin and process.stdout
            try:
                process.stdin.write(request)
                process.stdin.flush()
                result, error = pickle.load(process.stdout)
            except (EOFError, BrokenPipeError, pickle.UnpicklingError):
                message = f"{self._name} stopped with code {process.wait()}"
                self.close()
                raise InputError(f"{message}; check free memory and disk space, or run with -v for its log") from None
            except BaseException:  # The next call would otherwise read the reply to this one.
                self.close()
                raise
        if error:
            raise error
        return result

    def close(self) -> None:
        """Kill the subprocess, even during a call. In a forked child, leave it running."""
        process, self._process = self._process, None
        if process and os.getpid() == self._owner_pid:
            process.kill()
            with suppress(BrokenPipeError), process:  # Closes the pipes and reaps it.
                pass
            process.wait()


def _exit_with_parent(parent_pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(parent_pid)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_PARENT_POLL_SECONDS)
    os._exit(1)


def _serve_requests(parent_pid: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C and kills this process.
    # pycolmap releases the GIL during mapping and bundle adjustment, so this thread is not blocked.
    threading.Thread(target=_exit_with_parent, args=(parent_pid,), daemon=True).start()
    reply_stream = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        function, args, kwargs = pickle.load(sys.stdin.buffer)
        try:
            reply: tuple[object, Exception | None] = function(*args, **kwargs), None
        except Exception as error:
            reply = None, error
        pickle.dump(reply, reply_stream)
        reply_stream.flush()


if __name__ == "__main__":
    _serve_requests(int(sys.argv[1]))
