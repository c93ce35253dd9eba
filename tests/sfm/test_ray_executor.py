"""`--ray`, on a real cluster of two nodes on the loopback address."""

import os
import re
import secrets
import signal
import socket
import subprocess
import sys
from importlib.util import find_spec
from types import SimpleNamespace

import pytest

from tests.helpers import FAST_ARGUMENTS
from tests.rendering import save_model, save_room
from wamcli.sfm.store import MatchStore

needs_ray = pytest.mark.skipif(not find_spec("ray"), reason="needs the ray extra")
TWO_NODE_CLUSTER_SCRIPT = """
import sys
from ray.cluster_utils import Cluster
node = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 100 << 20, "node_ip_address": "127.0.0.1"}
cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
cluster.add_node(**node)
print(cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""


@pytest.fixture(scope="module")
def cluster():
    with pytest.MonkeyPatch.context() as patch:
        for name in ("USAGE_STATS_ENABLED", "ENABLE_WINDOWS_OR_OSX_CLUSTER"):  # No usage reports, and loopback only.
            patch.setenv(f"RAY_{name}", "0")
        patch.setenv("RAY_AUTH_MODE", "token")
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", TWO_NODE_CLUSTER_SCRIPT], **pipes) as cluster_process:
            yield SimpleNamespace(address=cluster_process.stdout.readline().strip(), pid=cluster_process.pid)


@pytest.fixture(scope="module")
def scene(wam, tmp_path_factory):
    directory = tmp_path_factory.mktemp("scene")
    save_model(directory / "sparse/0", save_room(directory / "images", [-16, -8, 0, 8, 16]))
    assert wam("colmap-import", directory, *FAST_ARGUMENTS).code == 0
    return directory


@needs_ray
def test_database_is_identical_after_workers_are_killed(wam, scene, cluster, tmp_path, monkeypatch):
    import psutil

    write_pair, stored, killed_pids = MatchStore.write_pair, [], []

    def write_pair_and_kill_workers(store, *values):
        stored.append(write_pair(store, *values))
        if len(stored) == 6:
            processes = psutil.Process(cluster.pid).children(recursive=True)
            killed_pids.extend(
                process.pid for process in processes if re.match("ray::(IDLE|.*_match)", " ".join(process.cmdline()))
            )
            for pid in killed_pids:
                os.kill(pid, signal.SIGKILL)

    monkeypatch.setattr(MatchStore, "write_pair", write_pair_and_kill_workers)
    monkeypatch.delattr("wamcli.sfm.executors.LocalExecutor.match_pairs")
    result = wam("colmap-import", scene, "-o", tmp_path, "--ray", cluster.address, *FAST_ARGUMENTS)
    assert result.code == 0 and killed_pids, result.err
    assert (tmp_path / "database.db").read_bytes() == (scene / "database.db").read_bytes()


@needs_ray
def test_poses_equal_local_poses(wam, scene, cluster, tmp_path):
    for name, ray_arguments in (("local", ()), ("ray", ("--ray", cluster.address))):
        assert wam("localize", scene, "--hold-out", 3, "-o", tmp_path / name, *ray_arguments, *FAST_ARGUMENTS).code == 0
    assert (tmp_path / "local/poses.txt").read_text() == (tmp_path / "ray/poses.txt").read_text()


@needs_ray
def test_unreachable_address_is_input_error(wam, scene, tmp_path):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused_socket.getsockname()[1]}"
        assert wam("colmap-import", scene, "-o", tmp_path, "--ray", address, "-q", *FAST_ARGUMENTS).is_input_error(
            address, "no cluster"
        )


def test_local_executor_uses_every_device(wam, scene, tmp_path, monkeypatch):
    from wamcli import Matcher

    used_matchers, match_images = set(), Matcher.match_images
    monkeypatch.setattr(
        Matcher, "replicate_on_devices", lambda self: [self.copy_to_device(self.device) for _ in range(2)]
    )
    monkeypatch.setattr(
        Matcher, "match_images", lambda self, *values: used_matchers.add(self) or match_images(self, *values)
    )
    assert wam("colmap-import", scene, "-o", tmp_path, *FAST_ARGUMENTS).code == 0 and len(used_matchers) == 2
    assert (tmp_path / "database.db").read_bytes() == (scene / "database.db").read_bytes()
