"""Formatting a command that the user can paste into a shell."""

import re
import shlex
import sys
from collections.abc import Iterable


def _quote_argument(argument: str, platform: str) -> str:
    if platform == "win32":
        if re.fullmatch(r"[\w./:\\-]+", argument):
            return argument
        # cmd.exe expands %NAME% even within quotes, so each percent sign is escaped outside them.
        return '"' + re.sub(r"(\\+)(?=%|$)", r"\1\1", argument).replace("%", '"^%"') + '"'
    if re.fullmatch(r"[\w./:-]+", argument):
        return argument
    return shlex.quote(argument) if re.search(r'["$`\\!]', argument) else f'"{argument}"'


def format_command(arguments: Iterable[object], platform: str = sys.platform) -> str:
    """Quote `arguments` for cmd.exe on Windows, and for a POSIX shell elsewhere."""
    return " ".join(_quote_argument(str(argument), platform) for argument in arguments)
