"""Turns the artifact updates of an outside agent's running task into streamed output."""

from collections.abc import Callable, Iterable

from a2a.types import Artifact

from conduit.bridges.a2a.parts import is_plain_text


class ArtifactStream:
    """Calls `append_output(text, offset)` with the text of the artifacts, separated by newlines.

    Output can only grow, so streaming stops if the agent changes earlier text. The final result is
    always complete.
    """

    def __init__(self, append_output: Callable[[str, int], None]) -> None:
        self._append_output = append_output
        self._output = bytearray()
        self._artifact_ids: list[str] = []
        self._has_diverged = False

    def apply_snapshot(self, artifacts: Iterable[Artifact]) -> None:
        texts = {a.artifact_id: text for a in artifacts if (text := _get_text(a))}
        data = "\n".join(texts.values()).encode()
        if data.startswith(self._output):
            self._artifact_ids, self._has_diverged = list(texts), False
            self._append(data[len(self._output) :].decode())
        else:
            self._has_diverged = True

    def apply_update(self, artifact: Artifact, is_append: bool) -> None:
        if self._has_diverged or not (text := _get_text(artifact)):
            return
        if artifact.artifact_id not in self._artifact_ids:
            self._artifact_ids.append(artifact.artifact_id)
            self._append(f"\n{text}" if self._output else text)
        elif is_append and artifact.artifact_id == self._artifact_ids[-1]:
            self._append(text)
        else:
            self._has_diverged = True

    def _append(self, text: str) -> None:
        if text:
            self._append_output(text, len(self._output))
            self._output += text.encode()


def _get_text(artifact: Artifact) -> str:
    return "".join(part.text for part in artifact.parts if is_plain_text(part))
