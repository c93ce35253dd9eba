"""Named weights and their download."""

import json
import logging
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.network.test_checkpoint import MATCH_ARGUMENTS
from wamcli import InputError, Matcher
from wamcli.network.registry import find_weights


@pytest.fixture
def server_responses(monkeypatch):
    """Serve the `outdoor` URL locally from the yielded queue of (status, body, missing_byte_count)."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body, missing_byte_count = responses.pop(0)
            self.send_response(status)
            self.send_header("Content-Length", str(len(body) + missing_byte_count))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    responses = []
    with HTTPServer(("127.0.0.1", 0), Handler) as httpd:
        threading.Thread(target=httpd.serve_forever, daemon=True).start()
        monkeypatch.setenv("WAM_OUTDOOR_URL", f"http://127.0.0.1:{httpd.server_port}/outdoor.ckpt")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.delenv("WAM_OFFLINE")
        yield responses
        httpd.shutdown()


def test_download_happens_once_and_discards_incomplete_files(wam, server_responses, checkpoint, tmp_path, caplog):
    content = checkpoint.read_bytes()
    for failed_response in [(404, b"", 0), (200, content[:99999], 5), (200, b"<html>sign in</html>", 0)]:
        server_responses.append(failed_response)
        result = wam(*MATCH_ARGUMENTS, "--weights", "outdoor")
        assert result.code == 2
        assert "error: outdoor: the download" in result.err
        assert not list((tmp_path / "cache").iterdir())
    server_responses.append((200, content, 0))
    first_result, second_result = (wam(*MATCH_ARGUMENTS, "--weights", "outdoor") for _ in range(2))
    assert first_result.code == second_result.code != 2
    assert "CC BY-NC" in first_result.err
    assert "Downloading" not in second_result.err
    assert "CC BY-NC" not in caplog.text  # The CLI prints the terms, so the library must not repeat them.
    assert (tmp_path / "cache" / "outdoor.ckpt").read_bytes() == content
    assert all(entry["present"] for entry in json.loads(wam("weights", "--json").out))


def test_offline_error_names_destination_path(wam, tmp_path):
    assert wam(*MATCH_ARGUMENTS, "--weights", "outdoor").is_input_error(
        "WAM_OFFLINE", tmp_path / "cache" / "outdoor.ckpt"
    )
    assert "CC BY-NC" in wam("weights").out


def test_library_download_logs_url_and_terms_once(server_responses, checkpoint, caplog):
    server_responses.append((200, checkpoint.read_bytes(), 0))
    for _ in range(2):
        Matcher("outdoor", device="cpu")
    ((logger_name, level, message),) = caplog.record_tuples
    assert (logger_name, level) == ("wamcli.network.registry", logging.WARNING)
    assert find_weights("outdoor").url in message and "CC BY-NC 4.0" in message and "no commercial use" in message


def test_library_logs_no_download_when_offline(server_responses, monkeypatch, caplog):
    monkeypatch.setenv("WAM_OFFLINE", "1")
    with pytest.raises(InputError, match="WAM_OFFLINE"):
        Matcher("outdoor", device="cpu")
    assert not caplog.records
