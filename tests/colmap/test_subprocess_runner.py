"""The subprocess under interrupts, crashes and forks, and its isolation from the calling program."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing

import psutil
import pytest

from wamcli import InputError
from wamcli.colmap.subprocess_runner import SubprocessRunner
from wamcli.io.text import parse_numbers


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_call_after_interrupt_returns_correct_result(request):
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores SIGINT.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))
    with closing(SubprocessRunner()) as runner:
        first_pid = runner.call(os.getpid)
        threading.Timer(0.1, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            runner.call(time.sleep, 60)
        assert runner.call(abs, -3) == 3 and not psutil.pid_exists(first_pid)


def test_call_after_crash_restarts_subprocess():
    with closing(SubprocessRunner()) as runner:
        with pytest.raises(InputError, match="stopped with code 7"):
            runner.call(os._exit, 7)
        assert runner.call(abs, -3) == 3


def test_busy_subprocess_exits_when_parent_is_killed():
    script = "\n".join(
        [
            "import os, threading, time",
            "from wamcli.colmap.subprocess_runner import SubprocessRunner",
            "runner = SubprocessRunner()",
            "print(runner.call(os.getpid), flush=True)",
            "threading.Timer(0.5, os.kill, (os.getpid(), 9)).start()",
            "runner.call(time.sleep, 120)",
        ]
    )
    subprocess_pid = int(subprocess.run([sys.executable, "-c", script], capture_output=True).stdout)
    deadline = time.monotonic() + 30
    while is_running(subprocess_pid) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not is_running(subprocess_pid)


def test_runner_in_forked_child_rejects_call_and_ignores_close(monkeypatch):
    with closing(SubprocessRunner()) as runner:
        process, child_pid = runner._process, os.getpid() + 1
        with monkeypatch.context() as patch:
            patch.setattr(os, "getpid", lambda: child_pid)
            with pytest.raises(RuntimeError, match="after a fork"):
                runner.call(abs, -3)
            runner.close()
        runner._process = process
        assert runner.call(os.getpid) == process.pid


def run_script(tmp_path, source):
    """Run `source` as a script file without a `__main__` guard."""
    (path := tmp_path / "script.py").write_text(f"from {SubprocessRunner.__module__} import SubprocessRunner\n{source}")
    return subprocess.run([sys.executable, path], capture_output=True, text=True, check=True, timeout=60)


def test_call_preserves_exception_type_and_message(colmap_runner):
    with pytest.raises(InputError, match=r"^list:1: contains a number that is not finite$"):
        colmap_runner.call(parse_numbers, ["nan"], "list:1")


def test_subprocess_does_not_import_torch(colmap_runner):
    assert not colmap_runner.call(eval, "'torch' in __import__('sys').modules")


@pytest.mark.parametrize("verbose", [False, True])
def test_subprocess_does_not_rerun_script_or_write_to_stdout(tmp_path, verbose):
    result = run_script(tmp_path, f"print('parent')\nSubprocessRunner({verbose}).call(print, 'child', flush=True)")
    assert (result.stdout, result.stderr) == ("parent\n", "child\n" if verbose else "")


@pytest.mark.skipif(sys.platform != "linux", reason="requires fork")
def test_runner_works_in_daemonic_process(tmp_path):
    source = """
import multiprocessing
context = multiprocessing.get_context("fork")
process = context.Process(target=lambda: print(SubprocessRunner().call(abs, -3)), daemon=True)
process.start()
process.join()
"""
    assert run_script(tmp_path, source).stdout == "3\n"
