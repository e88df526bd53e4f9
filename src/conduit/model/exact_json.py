"""JSON whose numbers stay as written. The CLI imports it, so it uses the standard library."""

import json
import os
lazy from typing import Any, NoReturn

_MAX_INTEGER_LENGTH = 4000  # Python refuses to convert integers of more than 4300 digits.


class ExactNumber:
    """A JSON number that `float` or `int` would round or respell, such as 1.10 or 1e999."""

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text

    def __repr__(self) -> str:
        return self.text

    def __float__(self) -> float:
        return float(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ExactNumber) and other.text == self.text

    def __hash__(self) -> int:
        return hash(self.text)


def decode_json(text: str | bytes | bytearray) -> Any:
    """Like `json.loads`, but with `ExactNumber` where needed. Raises ValueError for NaN."""
    return json.loads(
        text,
        parse_float=parse_exact_float,
        parse_int=_parse_integer,
        parse_constant=_refuse_constant,
    )


def encode_json(value: object, **options: Any) -> str:
    """Like `json.dumps` with `options`, but writes each `ExactNumber` as it was read."""
    marker = ""

    def mark_number(number: object) -> str:
        # `json` cannot emit raw text, so the number passes as a string between random markers.
        nonlocal marker
        if not isinstance(number, ExactNumber):
            raise TypeError(f"{type(number).__name__} is not a JSON type")
        marker = marker or os.urandom(16).hex()
        return f"{marker}{number.text}{marker}"

    text = json.dumps(value, default=mark_number, **options)
    return text.replace(f'"{marker}', "").replace(f'{marker}"', "") if marker else text


def parse_exact_float(text: str) -> float | ExactNumber:
    value = float(text)
    return value if repr(value) == text else ExactNumber(text)


def _parse_integer(text: str) -> int | ExactNumber:
    return ExactNumber(text) if text == "-0" or len(text) > _MAX_INTEGER_LENGTH else int(text)


def _refuse_constant(text: str) -> NoReturn:
    raise ValueError(f"{text} is not a JSON number")
