"""Loading weights when memory is exhausted or WAM_OFFLINE is set."""

import errno

import pytest

from wamcli import InputError
from wamcli.network.registry import check_download_allowed, find_weights


@pytest.mark.parametrize(
    "error",
    [MemoryError(), RuntimeError("unable to mmap: Cannot allocate memory (12)"), OSError(errno.ENOMEM, "ENOMEM")],
)
def test_weight_loading_reports_out_of_memory(wam, stereo_files, monkeypatch, error):
    def raise_error(*_arguments):
        raise error

    monkeypatch.setattr("wamcli.network.checkpoint.safe_open", raise_error)
    assert wam("match", *stereo_files).is_input_error("out of memory")


@pytest.mark.parametrize("value", ["0", "", "false", "No"])
def test_check_online_allows_download_if_wam_offline_is_false(monkeypatch, value):
    with pytest.raises(InputError, match="WAM_OFFLINE"):
        check_download_allowed(find_weights("outdoor"))
    monkeypatch.setenv("WAM_OFFLINE", value)
    check_download_allowed(find_weights("outdoor"))
