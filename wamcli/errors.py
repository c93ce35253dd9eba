"""The exceptions that mean "could not run", as opposed to a fault in `wam`."""

import errno

_ALLOCATION_MESSAGES = ("out of memory", "allocate memory", "insufficient memory", "bad_alloc")


class InputError(ValueError):
    """A file or setting cannot be used. The message is one line that names it."""


class ImageDecodeError(InputError):
    """An image file cannot be decoded. A scene skips such a file and names it."""


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` is an allocation failure, which torch and OpenCV report only in their messages."""
    if isinstance(error, InputError):
        return False
    if isinstance(error, OSError) and error.errno:
        return error.errno == errno.ENOMEM
    return isinstance(error, MemoryError) or any(message in str(error).lower() for message in _ALLOCATION_MESSAGES)
