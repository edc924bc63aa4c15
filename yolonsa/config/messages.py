"""Validation failures in the user's terms, without pydantic's wording or the names of classes."""

from collections.abc import Sequence
from os import PathLike
from typing import Any

from pydantic_core import ErrorDetails

MAX_VALUE_LENGTH = 80
# By pydantic's error type, or by its first word. The fields are those of the error's context.
EXPECTED_VALUES = {
    **dict.fromkeys(("dict", "model", "mapping", "dataclass"), "a mapping of keys to values"),
    **dict.fromkeys(("list", "tuple", "sequence", "iterable"), "a list"),
    **dict.fromkeys(("float", "finite"), "a number"),
    "int": "a whole number",
    "bool": "True or False",
    "string": "text",
    "literal_error": "{expected}",
    "greater_than": "more than {gt:g}",
    "greater_than_equal": "at least {ge:g}",
    "less_than": "less than {lt:g}",
    "less_than_equal": "at most {le:g}",
    "multiple_of": "a multiple of {multiple_of}",
    "too_short": "at least {min_length} item(s)",
    "too_long": "at most {max_length} item(s)",
    "string_pattern_mismatch": "only letters, digits, _ and -",
    "is_instance_of": "instances of yolonsa.{class}",
}


def format_value(value: Any) -> str:
    """Return `value` on one line of at most `MAX_VALUE_LENGTH` characters. An arbitrary object is abbreviated."""
    is_printable = value is None or isinstance(value, str | int | float | list | tuple | dict | PathLike)
    text = " ".join(str(value).split()) if is_printable else "..."
    return text if len(text) <= MAX_VALUE_LENGTH else f"{text[: MAX_VALUE_LENGTH - 3]}..."


def describe_expected_value(errors: Sequence[ErrorDetails]) -> str:
    """Return "expected ..." for the `errors` of one key, which has one for each alternative of its type."""
    alternatives = []
    for error in errors:
        kind = error["type"]
        if template := EXPECTED_VALUES.get(kind) or EXPECTED_VALUES.get(kind.partition("_")[0]):
            alternatives.append(template.format(**error.get("ctx", {})))
        elif error["msg"].startswith("expected "):  # a PydanticCustomError of this package
            alternatives.append(error["msg"].removeprefix("expected "))
    return f"expected {' or '.join(dict.fromkeys(alternatives)) or 'another value'}"
