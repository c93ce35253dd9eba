"""A Matcher that a forked child inherits."""

import subprocess
import sys

import pytest

FORK_AFTER_MATCHING = """
import faulthandler, multiprocessing, torch, wamcli
from skimage.data import stereo_motorcycle
torch.set_num_threads(2)
matcher, (left, right, _) = wamcli.Matcher(preset="fast", device="cpu"), stereo_motorcycle()
def print_match_count():
    print(len(matcher.match(left, right)), torch.get_num_threads(), flush=True)
def run_child():
    faulthandler.dump_traceback_later(60, exit=True)
    print_match_count()
print_match_count()
child = multiprocessing.get_context("fork").Process(target=run_child)
child.start()
child.join()
print_match_count()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="requires fork")
def test_matcher_works_in_forked_child():
    result = subprocess.run([sys.executable, "-c", FORK_AFTER_MATCHING], capture_output=True, text=True, check=True)
    before, child, after = result.stdout.splitlines()
    assert before == child == after and int(before.split()[0]) > 500
