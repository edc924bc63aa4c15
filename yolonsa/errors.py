"""The exception for errors that the user can correct."""

from collections.abc import Iterable
from difflib import get_close_matches

from yolonsa.escaping import escape_lines


class YolonsaError(Exception):
    """A problem that the user can fix. The command line prints it as one line, with no traceback."""

    def __str__(self) -> str:
        return escape_lines(super().__str__())


def build_unknown_name_error(kind: str, name: str, valid_names: Iterable[str]) -> YolonsaError:
    """Build the error for an unknown name.

    Args:
        kind: What the name refers to, such as "key" or "scheme".
        name: The unknown name.
        valid_names: The accepted names.

    Returns:
        An error that suggests the closest valid name, or lists all of them if none is similar.
    """
    choices = sorted(valid_names)
    matches = get_close_matches(name.lower(), choices, n=1)
    hint = f"Did you mean '{matches[0]}'?" if matches else f"Choose from: {', '.join(choices)}."
    return YolonsaError(f"Unknown {kind} '{name}'. {hint}")
