"""Parsing option values, and reading text and JSON from files and stdin."""

import argparse
import sys
lazy from typing import Any

from conduit import limits
from conduit.client.requests import convert_encoding_error
from conduit.errors import ConduitError, ErrorCode
from conduit.model.exact_json import decode_json
lazy from conduit.presentation.prompts import DEFAULT_TURN_BUDGET

_MAX_INPUT_BYTES = 8 * limits.PARAMS_BYTES  # Indented JSON can be far larger than its params.


def parse_seconds(text: str) -> float:
    try:
        if 0 <= (value := float(text)) <= limits.LONGEST_WAIT_SECONDS:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(
        f"{text!r} is not a number of seconds, such as 30 or 0.5, between 0 and ten years"
    )


def parse_lifetime(text: str) -> float:
    if (seconds := parse_seconds(text)) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is below the minimum of 1 second")
    return seconds


def parse_count(text: str) -> int:
    if text.strip().isdecimal() and int(text) > 0:
        return int(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")


def normalize_choice(text: str) -> str:
    return text.strip().lower()


def add_budget_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--budget",
        type=parse_count,
        metavar="N",
        help=f"model turns an hour for each sender (default: {DEFAULT_TURN_BUDGET})",
    )


def read_text_argument(text: str) -> str:
    """Return the TEXT argument, or for `-` the text of stdin."""
    return read_text("-", "TEXT") if text == "-" else text


def read_text(path: str, option: str) -> str:
    """Return the text of the file `path`, or for `-` that of stdin. Errors name `option`."""
    name = "stdin" if path == "-" else path
    try:
        with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
            data = file.read(_MAX_INPUT_BYTES + 1)
        if len(data) > _MAX_INPUT_BYTES:
            raise ConduitError(
                ErrorCode.TOO_LARGE, f"{name} is over 8 MiB.", hint="Send it with --attach."
            )
        return data.decode("utf-8-sig")
    except OSError as error:
        raise ConduitError(
            ErrorCode.USAGE, f"{option}: cannot read {name}: {error.strerror}."
        ) from None
    except UnicodeDecodeError:
        raise ConduitError(
            ErrorCode.USAGE, f"{option}: {name} is not UTF-8.", hint="Save it as UTF-8."
        ) from None


def read_secret(path: str, option: str) -> str:
    secret = read_text(path, option).strip("\r\n")
    if not secret.strip():
        raise ConduitError(ErrorCode.USAGE, f"{option}: {path} is empty.")
    return secret


def read_json(source: str, option: str) -> Any:
    """Parse `source`, the file that `@FILE` names, or for `-` stdin. Numbers stay as written."""
    is_from_file = source == "-" or source.startswith("@")
    text = read_text(source.removeprefix("@"), option) if is_from_file else source
    try:
        return decode_json(text)
    except RecursionError as error:
        raise convert_encoding_error(error) from None
    except ValueError as error:
        origin = f"{option} {source}" if is_from_file else option
        hint = f"""Write it like {option} '{{"key": "value"}}', or use @FILE."""
        raise ConduitError(
            ErrorCode.INVALID_PARAMS,
            f"{origin} is not JSON: {error}.",
            hint="" if is_from_file else hint,
        ) from None
