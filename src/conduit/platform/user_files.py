"""Reading and atomically replacing text files that belong to the user."""

import errno
import os
import stat
from pathlib import Path
lazy import tempfile


def read_text(path: Path) -> str | None:
    """Return the text with its line endings and byte order mark, or None if there is no file."""
    try:
        return path.read_bytes().decode()
    except FileNotFoundError:
        return None


def replace_text(path: Path, text: str) -> None:
    """Replace the file's text atomically, preserving its mode, its owner and any symlink."""
    target = Path(os.path.realpath(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    previous = target.stat() if target.exists() else None
    if previous and not previous.st_mode & stat.S_IWUSR:
        raise PermissionError(errno.EACCES, "The file is read-only")
    descriptor, temporary_path = tempfile.mkstemp(dir=target.parent, prefix=f".{target.name}.")
    try:
        with open(descriptor, "wb") as file:
            file.write(text.encode())
            if previous:
                os.fchmod(descriptor, stat.S_IMODE(previous.st_mode))
                if os.geteuid() == 0:
                    os.fchown(descriptor, previous.st_uid, previous.st_gid)
            file.flush()
            os.fsync(descriptor)
        os.replace(temporary_path, target)
    finally:
        Path(temporary_path).unlink(missing_ok=True)


def get_directory_from_environment(variable: str, default: Path) -> Path:
    return Path(os.environ.get(variable) or default).expanduser().absolute()
