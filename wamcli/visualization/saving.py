"""Writing a figure."""

import io
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.text import Text

from wamcli.io.files import append_signature, write_atomically
from wamcli.io.text import replace_surrogates


def save_figure(path: Path, figure: Figure) -> None:
    """Write `figure` atomically and with a signature, in the format given by the suffix of `path`."""
    for text in figure.findobj(Text):
        text.set_text(replace_surrogates(text.get_text()))
    figure.savefig(buffer := io.BytesIO(), format=path.suffix[1:].lower())
    write_atomically(path, append_signature(buffer.getvalue()))
