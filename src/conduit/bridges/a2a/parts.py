"""Converts between A2A parts and conduit's params, results and attachments, for both directions."""

import hashlib
import math
import mimetypes
import os
import shutil
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Any

import msgspec
from a2a.types import Part
from google.protobuf.json_format import MessageToDict, ParseDict
from google.protobuf.struct_pb2 import Value

from conduit import limits
from conduit.errors import ConduitError, ErrorCode
from conduit.model.exact_json import ExactNumber, parse_exact_float
from conduit.model.message import Attachment, AttachmentSet
from conduit.model.names import reserve_file_name
from conduit.platform.files import sync_directory

JSON_TYPE = "application/json"
TEXT_TYPE = "text/plain"
BINDINGS = ("JSONRPC", "HTTP+JSON")

METHOD_KEY = "method"
"""The metadata key that names a skill, since an A2A message has no field for it."""

MAX_INLINE_FILE_BYTES = 16 * limits.MIB
"""The limit on the files of one outgoing message, which A2A embeds in its JSON."""
MAX_BODY_BYTES = 4 * MAX_INLINE_FILE_BYTES

_MAX_EXACT_INTEGER = 2**53  # A data part's numbers are doubles.
_MAX_DATA_DEPTH = 24  # Protobuf allows 100 nested messages, and uses three for each JSON object.
_URL_PART_FIELDS = {"url", "filename", "mediaType"}

type InlineFile = tuple[str, bytes]

decode_json = msgspec.json.Decoder(float_hook=parse_exact_float).decode
_decode_doubles = msgspec.json.Decoder(float_hook=float).decode
encode_json = msgspec.json.Encoder(enc_hook=lambda number: msgspec.Raw(number.text)).encode


def round_to_doubles(value: Any) -> Any:
    """Return `value` as plain JSON, with a float for each `ExactNumber`."""
    return _decode_doubles(encode_json(value))


@dataclass
class PartContent:
    """The content of a list of parts, grouped by kind."""

    texts: list[str] = field(default_factory=list)
    data: list[Any] = field(default_factory=list)
    urls: list[dict[str, str]] = field(default_factory=list)  # Never fetched.
    files: list[InlineFile] = field(default_factory=list)

    @classmethod
    def from_parts(cls, parts: Iterable[Part]) -> PartContent:
        content = cls()
        for part in parts:
            content._add_part(part)
        return content

    def _add_part(self, part: Part) -> None:
        match part.WhichOneof("content"):
            case "text" if not is_plain_text(part):
                try:
                    self.data.append(decode_json(part.text))
                except ValueError, RecursionError:
                    self.texts.append(part.text)
            case "text":
                self.texts.append(part.text)
            case "data":
                self.data.append(decode_value(part.data))
            case "url":
                fields = MessageToDict(part).items()
                self.urls.append({key: text for key, text in fields if key in _URL_PART_FIELDS})
            case "raw":
                suffix = mimetypes.guess_extension(part.media_type) or ""
                self.files.append((part.filename or f"file{suffix}", part.raw))
            case _:
                raise ConduitError(
                    ErrorCode.INVALID_PARAMS,
                    "A part has no content.",
                    hint="Set one of: text, data, raw, url.",
                )

    def to_params(self, text_key: str = "text") -> Any:
        """Return the data, with the text and URLs as further fields unless their keys collide."""
        fields: dict[str, Any] = {text_key: "\n".join(self.texts)} if self.texts else {}
        if self.urls:
            fields["urls"] = self.urls
        if not self.data:
            return fields
        data = self.data[0] if len(self.data) == 1 else self.data
        if not fields:
            return data
        if isinstance(data, dict) and not data.keys() & fields:
            return data | fields
        return fields | {"data": data}

    def to_result(self) -> Any:
        if self.data or self.urls:
            return self.to_params()
        return "\n".join(self.texts) if self.texts else None


def is_plain_text(part: Part) -> bool:
    return part.HasField("text") and part.media_type.partition(";")[0].strip() != JSON_TYPE


def build_request_parts(params: Any) -> list[Part]:
    """Invert `PartContent.to_params`. Text gets its own part, since most agents read no other."""
    if not isinstance(params, dict):
        return [_build_value_part(params)]
    fields, parts = dict(params), []
    if isinstance(fields.get("text"), str):
        parts.append(Part(text=fields.pop("text")))
    if _has_url_parts(fields):
        parts += [ParseDict(url_part, Part()) for url_part in fields.pop("urls")]
    return [*parts, _build_value_part(fields)] if fields or not parts else parts


def build_result_parts(result: Any) -> list[Part]:
    """Invert `PartContent.to_result`."""
    if _has_url_parts(result):
        return build_request_parts(result)
    return [] if result is None else [_build_value_part(result)]


def read_file_parts(paths: Iterable[Path]) -> list[Part]:
    try:
        return [
            Part(raw=path.read_bytes(), filename=path.name, media_type=guess_media_type(path.name))
            for path in paths
        ]
    except OSError as error:
        raise ConduitError(
            ErrorCode.INVALID_ATTACHMENT, f"Cannot read an attachment: {error.strerror}."
        ) from None


def guess_media_type(file_name: str) -> str:
    media_type, compression = mimetypes.guess_type(f"/{file_name}")
    return media_type if media_type and not compression else "application/octet-stream"


def store_files(root: Path, files: list[InlineFile]) -> AttachmentSet:
    """Write and sync `files` in a new directory under `root`, with safe and distinct names."""
    if len(files) > limits.ATTACHMENTS:
        raise ConduitError(
            ErrorCode.TOO_LARGE,
            f"A message takes at most {limits.ATTACHMENTS} files.",
            hint="Send an archive.",
        )
    directory = root / os.urandom(16).hex()
    reserved_names: set[str] = set()
    attachments = []
    try:
        directory.mkdir(parents=True)
        for requested_name, data in files:
            name = reserve_file_name(_sanitize_file_name(requested_name), reserved_names)
            with open(directory / name, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file)
            attachments.append(Attachment(name, len(data), hashlib.sha256(data).hexdigest()))
        sync_directory(directory)
        sync_directory(root)
    except OSError as error:
        shutil.rmtree(directory, ignore_errors=True)
        raise ConduitError(
            ErrorCode.DISK_FULL, f"Cannot store the files: {error.strerror}."
        ) from None
    return AttachmentSet(directory.name, attachments)


def _sanitize_file_name(path: str) -> str:
    base_name = unicodedata.normalize("NFC", path.replace("\\", "/").rpartition("/")[2])
    name = base_name.encode()[-200:].decode(errors="ignore")  # Keep the end, with the suffix.
    return name if name.strip(".") else "file"


def _has_url_parts(value: Any) -> bool:
    urls = value.get("urls") if isinstance(value, dict) else None
    return isinstance(urls, list) and bool(urls) and all(map(_is_url_part, urls))


def _is_url_part(value: Any) -> bool:
    if not (isinstance(value, dict) and "url" in value and value.keys() <= _URL_PART_FIELDS):
        return False
    return all(isinstance(text, str) for text in value.values())


def _build_value_part(value: Any) -> Part:
    if isinstance(value, str):
        return Part(text=value)
    if _fits_data_part(value):
        return Part(data=ParseDict(round_to_doubles(value), Value()), media_type=JSON_TYPE)
    return Part(text=encode_json(value).decode(), media_type=JSON_TYPE)


def _fits_data_part(value: Any, depth: int = 0) -> bool:
    if isinstance(value, dict | list):
        children = value.values() if isinstance(value, dict) else value
        return depth < _MAX_DATA_DEPTH and all(_fits_data_part(c, depth + 1) for c in children)
    if isinstance(value, ExactNumber):
        with suppress(InvalidOperation):  # The exponent exceeds even Decimal's range.
            return Decimal(value.text) == Decimal(repr(float(value)))
        return False
    return not isinstance(value, int) or abs(value) < _MAX_EXACT_INTEGER


def decode_value(value: Value) -> Any:
    """Convert a protobuf `Value` to JSON. 3.0 becomes 3, as an integer parameter requires."""
    match value.WhichOneof("kind"):
        case "struct_value":
            # Protobuf maps have no stable order, and a repeated message must give the same text.
            fields = sorted(value.struct_value.fields.items())
            return {key: decode_value(child) for key, child in fields}
        case "list_value":
            return [decode_value(child) for child in value.list_value.values]
        case "number_value":
            number = value.number_value
            if not math.isfinite(number):
                raise ConduitError(ErrorCode.INVALID_PARAMS, f"{number} is not a JSON number.")
            is_integer = number.is_integer() and abs(number) < _MAX_EXACT_INTEGER
            return int(number) if is_integer else number
        case "string_value":
            return value.string_value
        case "bool_value":
            return value.bool_value
    return None
