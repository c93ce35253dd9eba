import pytest


def test_bench_reports_stages_memory_and_flops(wam):
    arguments = "--preset", "paper", "--size", 128, "--peer", "RootSIFT", "--rounds", 1, "--json"
    preset_timing, sift_timing = wam("bench", *arguments).json
    assert list(preset_timing) == [
        *("name", "seconds", "steps", "peak_bytes", "precision"),
        *("operations", "peak_operations_a_second", "share_of_peak"),
    ]
    assert {"encoder", "coarse", "fine"} <= preset_timing["steps"].keys() and sift_timing["name"] == "RootSIFT"
    assert sum(preset_timing["steps"].values()) == pytest.approx(preset_timing["seconds"])
    assert preset_timing["peak_bytes"] > 10 << 20
    assert 3e9 < preset_timing["operations"] < 12e9 and sift_timing["operations"] == 0
    assert sift_timing["steps"] == {} and sift_timing["seconds"] > 0


def test_bench_rejects_unknown_baseline(wam):
    assert wam("bench", "--peer", "nobody").is_input_error("nobody", "RootSIFT")
