"""The base class of all configurations."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from yolonsa.config.messages import describe_expected_value, format_value
from yolonsa.config.ultralytics_keys import VALUE_ADVICE, accept_key, list_rule_verbs
from yolonsa.errors import YolonsaError, build_unknown_name_error

MIN_KEY_SIMILARITY = 0.7
_VERBS_BY_KEY: dict[str, set[str]] = defaultdict(set)


class BaseConfig(BaseModel):
    """An immutable set of keys. A validation failure raises a one-line `YolonsaError` that names the key.

    Attributes:
        verb: The verb whose rows of `ultralytics_keys.RULES` apply. Empty for the keys of a file.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)
    verb: ClassVar[str] = ""

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        for key in cls.model_fields if cls.verb else ():
            _VERBS_BY_KEY[key].add(cls.verb)

    @model_validator(mode="wrap")
    @classmethod
    def _translate_validation_errors(cls, values: Any, validate: Any) -> Self:
        if not isinstance(values, dict):
            return validate(values)  # the enclosing configuration reports a failure, under its key
        values = cls.select_known_keys(values, cls.model_fields)
        # freeze=None means "freeze no part", whereas the value None selects the scheme's default.
        texts = {key: value for key, value in values.items() if isinstance(value, str) and key != "freeze"}
        values = values | {key: None for key, text in texts.items() if text == "None"}
        if cls.verb:  # as in Ultralytics, None selects a key's default
            defaulted_keys = {key for key, field in cls.model_fields.items() if field.default is not None}
            values = {key: value for key, value in values.items() if value is not None or key not in defaulted_keys}
        try:
            return validate(values)
        except ValidationError as error:
            key = str(error.errors()[0]["loc"][0])
            if key not in values:
                raise YolonsaError(f"{key}= is required: {cls.model_fields[key].description}") from None
            expected = describe_expected_value([details for details in error.errors() if details["loc"][0] == key])
            advice = f" {VALUE_ADVICE[cls.verb, key]}." if (cls.verb, key) in VALUE_ADVICE else ""
            raise YolonsaError(f"{key}={format_value(values[key])}: {expected}.{advice}") from None

    @classmethod
    def select_known_keys(cls, values: Mapping[Any, Any], known_keys: Collection[str]) -> dict[str, Any]:
        """Return the `values` of `known_keys`. Any other key must be one that Ultralytics has, at an accepted value.

        Raises:
            YolonsaError: A key is unknown, belongs to another verb, or asks for something that yolonsa does not do.
        """
        for key in values:
            if key not in known_keys and not (cls.verb and accept_key(cls.verb, key, values)):
                raise cls._build_unknown_key_error(str(key), known_keys)
        return {key: value for key, value in values.items() if key in known_keys}

    @classmethod
    def _build_unknown_key_error(cls, key: str, known_keys: Collection[str]) -> YolonsaError:
        if not cls.verb:
            return build_unknown_name_error("key", key, known_keys)
        verbs = _VERBS_BY_KEY.get(key) or list_rule_verbs(key)
        if cls.verb in verbs:
            advice = f"{key}= for the whole run" if "streams" in known_keys else f"STAGE.{key}= for one stage"
            return YolonsaError(f"{key}= is at the wrong level. Write {advice}.")
        if verbs:
            return YolonsaError(f"{key}= is a key of {', '.join(sorted(verbs))}, and not of {cls.verb}. Remove it.")
        if matches := get_close_matches(key.lower(), known_keys, 1, MIN_KEY_SIMILARITY):
            return YolonsaError(f"Unknown key '{key}'. Did you mean '{matches[0]}'?")
        return YolonsaError(f"Unknown key '{key}'. For the keys, run: yolonsa {cls.verb} --help")

    @classmethod
    def list_help_rows(cls) -> list[tuple[str, str, str]]:
        """Return (key, default in command-line syntax, description) for each field."""
        rows = []
        for key, field in cls.model_fields.items():
            default = "" if field.is_required() or field.default in (None, {}) else field.default
            default_text = "+".join(map(str, default)) if isinstance(default, list) else str(default)
            rows.append((key, default_text, field.description or ""))
        return rows

    def dump_explicit_values(self) -> dict[str, Any]:
        """Return the explicitly set keys, with JSON-compatible values."""
        return self.model_dump(mode="json", exclude_unset=True)
