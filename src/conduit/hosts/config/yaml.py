"""The `Syntax` for YAML. The parser only supplies offsets, since serializing would reformat."""

import io
import re
import sys
import textwrap
from collections.abc import Iterator
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import CollectionNode, MappingNode

from conduit.hosts.config.brackets import Brackets
from conduit.hosts.config.syntax import KeyPath

COMMENT = re.compile(r"#.*")


def load(text: str) -> Any:
    try:
        data = _create_yaml().load(text)
    except MarkedYAMLError as error:
        # The library's message quotes the file, which may contain secrets.
        raise ValueError(f"not valid YAML at line {error.problem_mark.line + 1}") from None
    except YAMLError:
        raise ValueError("not valid YAML") from None
    return {} if data is None else data


def insert(text: str, key_path: KeyPath, value: Any) -> str:
    container = _find_node(text, key_path[:-1])
    if isinstance(container, CollectionNode) and container.flow_style:
        return _build_brackets(text, container).append(key_path[-1], value)
    block = io.StringIO()
    _create_yaml().dump({key_path[-1]: value} if isinstance(key_path[-1], str) else [value], block)
    lines = block.getvalue()
    if isinstance(container, CollectionNode):
        first = _list_items(container)[0][0] if isinstance(container, MappingNode) else container
        lines = textwrap.indent(lines, " " * first.start_mark.column)
    if not text.endswith("\n") and text:
        text += "\n"
    offset = _find_line_end(text, _get_end_offset(container)) if len(key_path) > 1 else len(text)
    return text[:offset] + lines + text[offset:]


def delete(text: str, key_path: KeyPath) -> str:
    container = _find_node(text, key_path[:-1])
    index = _get_index(container, key_path[-1])
    if container.flow_style:
        return _build_brackets(text, container).remove(index)
    first, last = _list_items(container)[index]
    start = text.rfind("\n", 0, first.start_mark.index) + 1
    end = _find_line_end(text, max(_get_end_offset(first), _get_end_offset(last)))
    spans = (span for span in _find_comments(text) if start <= span[0] < end)
    comments = "".join(f"{text[slice(*span)]}\n" for span in spans)
    return text[:start] + comments + text[end:]


def _find_comments(text: str) -> Iterator[tuple[int, int]]:
    """Yield the span of each comment. Only comments and whitespace lie between two tokens."""
    offset = 0
    for token in _create_yaml().scan(text):
        yield from (
            match.span() for match in COMMENT.finditer(text, offset, token.start_mark.index)
        )
        offset = max(offset, token.end_mark.index)


def _create_yaml() -> YAML:
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = False
    yaml.width = sys.maxsize
    yaml.representer.sort_base_mapping_type_on_output = False
    return yaml


def _find_node(text: str, key_path: KeyPath) -> Any:
    node = _create_yaml().compose(text)
    for path_key in key_path:
        node = _list_items(node)[_get_index(node, path_key)][1]
    return node


def _list_items(container: Any) -> list[tuple[Any, Any]]:
    """Return the first and last node of each item: a key and its value, or an element twice."""
    if isinstance(container, MappingNode):
        return list(container.value)
    return [(element, element) for element in container.value]


def _get_index(container: Any, path_key: str | int) -> int:
    if isinstance(path_key, int):
        return path_key
    keys = [key.value for key, _ in container.value]
    if path_key not in keys:
        raise ValueError(f"`{path_key}` is merged in from elsewhere in the file")
    return keys.index(path_key)


def _get_end_offset(node: Any) -> int:
    """Return the offset after the text of `node`. A block's `end_mark` includes later comments."""
    if isinstance(node, CollectionNode) and not node.flow_style:
        return max(map(_get_end_offset, _list_items(node)[-1]))
    return int(node.end_mark.index) if node.value != "" or node.style else 0


def _find_line_end(text: str, offset: int) -> int:
    return text.find("\n", offset - 1) + 1 or len(text)


def _build_brackets(text: str, container: Any) -> Brackets:
    spans = [
        (first.start_mark.index, last.end_mark.index) for first, last in _list_items(container)
    ]
    code = list(text)
    for start, end in _find_comments(text):
        code[start:end] = " " * (end - start)
    return Brackets(
        text, "".join(code), container.start_mark.index, container.end_mark.index - 1, spans
    )
