"""A program in a pseudo-terminal, provided by a private tmux server."""

import re
import shlex
import subprocess
import time

from tests.support.nodes import wait_until

TIMEOUT_SECONDS = 120
KEY_DELAY_SECONDS = 1.5  # Hosts ignore a key that closely follows a paste or a new dialog.


class Terminal:
    def __init__(self, socket_path, command, directory, environment):
        self._tmux = ["tmux", "-u", "-f", "/dev/null", "-S", str(socket_path)]
        script = f"{shlex.join(map(str, command))}; echo HOST EXITED; read _"
        options = ["-d", "-x", "160", "-y", "50", "-c", str(directory)]
        subprocess.run([*self._tmux, "new-session", *options, script], env=environment, check=True)

    def read_screen(self):
        return subprocess.check_output([*self._tmux, "capture-pane", "-p"], text=True)

    def wait_until(self, condition, timeout=TIMEOUT_SECONDS):
        """Like `wait_until`, with the screen in the failure message."""
        try:
            return wait_until(condition, timeout)
        except AssertionError:
            raise AssertionError(f"Timed out. The screen:\n{self.read_screen()}") from None

    def wait_for_text(self, pattern):
        return self.wait_until(lambda: re.search(pattern, self.read_screen()))

    def press(self, key):
        subprocess.run([*self._tmux, "send-keys", key], check=True)

    def type_text(self, text):
        subprocess.run([*self._tmux, "send-keys", "-l", text], check=True)
        self.wait_for_text(r"[\s│┃]*".join(map(re.escape, text[-20:].replace(" ", ""))))

    def submit(self, text):
        self.type_text(text)
        time.sleep(KEY_DELAY_SECONDS)
        self.press("Enter")

    def answer_dialog(self, pattern, key):
        self.wait_for_text(pattern)
        time.sleep(KEY_DELAY_SECONDS)
        self.press(key)

    def close(self):
        subprocess.run([*self._tmux, "kill-server"], stderr=subprocess.DEVNULL)
