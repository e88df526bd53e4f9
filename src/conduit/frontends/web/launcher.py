"""Opens the page in the user's browser, without exposing its token to other users."""

import contextlib
import html
import tempfile
from pathlib import Path

from conduit.platform.spawning import get_module_command, start_in_background


class BrowserLauncher:
    """Passes the URL through a private redirect file, since any user can read a command line."""

    def __init__(self) -> None:
        self._redirect_path: Path | None = None

    def open_url(self, url: str) -> None:
        """Start the browser. Raises OSError if the redirect file cannot be written."""
        # A snap can read the home directory, but neither its hidden entries nor the system's /tmp.
        descriptor, path = tempfile.mkstemp(prefix="conduit-ui-", suffix=".html", dir=Path.home())
        self._redirect_path = Path(path)
        with open(descriptor, "w", encoding="utf-8") as file:
            file.write(f'<meta http-equiv="refresh" content="0;url={html.escape(url)}">')
        # In a separate process, a browser can neither block the server nor write to its terminal.
        start_in_background(get_module_command("webbrowser", "-t", self._redirect_path.as_uri()))

    def delete_redirect_file(self) -> None:
        if self._redirect_path:
            with contextlib.suppress(OSError):
                self._redirect_path.unlink()
            self._redirect_path = None
