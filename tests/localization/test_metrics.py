"""Localization recall."""

from wamcli.localization.metrics import summarize_localization


def test_summarize_localization_counts_failed_queries_in_recall_and_medians():
    summary = summarize_localization([(0.1, 1), (0.3, 1), (0.1, 7), None, None])
    assert list(summary["recall"].values()) == [20, 40, 60] and summary["median_position_error"] == 0.3
