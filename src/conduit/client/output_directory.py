"""Copying an answer's files out of the node's home, without overwriting anything."""

import filecmp
import os
import shutil
from itertools import count

from conduit.errors import ConduitError, ErrorCode


def create_output_directory(directory: str | os.PathLike[str]) -> None:
    """Call this before sending, so that an unusable `directory` is refused and costs no work."""
    try:
        os.makedirs(directory, exist_ok=True)
        if not os.access(directory, os.W_OK | os.X_OK):
            raise PermissionError(0, "Permission denied")
    except OSError as error:
        cause = f"Cannot write to the output directory {os.fspath(directory)}: {error.strerror}."
        raise ConduitError(ErrorCode.USAGE, cause) from None


def copy_to_directory(source: str, directory: str | os.PathLike[str]) -> str:
    """Copy `source` into `directory`, and return the copy's absolute path. Raises OSError.

    If the name is taken, a number is added to it, unless that file has the same content.
    """
    stem, suffix = os.path.splitext(os.path.basename(source))
    for number in count(1):
        name = f"{stem}-{number}{suffix}" if number > 1 else stem + suffix
        target = os.path.abspath(os.path.join(directory, name))
        try:
            open(target, "xb").close()
        except FileExistsError:
            is_regular_file = os.path.isfile(target) and not os.path.islink(target)
            if is_regular_file and filecmp.cmp(source, target, shallow=False):
                break
            continue
        try:
            shutil.copyfile(source, target)
        except BaseException:
            os.unlink(target)
            raise
        break
    return target
