"""Benchmarks, run as `python -m benchmarks.NAME`, in a process that is tuned as the command's is."""

from wamcli import configure_process

configure_process()
