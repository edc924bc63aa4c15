"""Field types that parse command-line strings and constrain values."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainValidator
from pydantic_core import PydanticCustomError

from yolonsa.errors import YolonsaError, build_unknown_name_error

PARTS = ("backbone", "neck", "head")
MAX_FROZEN_LAYERS = 1000

MIN_IMAGE_SIZE, MAX_IMAGE_SIZE = 64, 4096
PRECISIONS = {"8": 8, "int8": 8, "w8a8": 8, "16": 16, "fp16": 16, "w16a16": 16, "32": 32, "fp32": 32}
DEFAULT_CONF = 0.25
OTHER_CLASSES = "*"  # the key of Thresholds for the classes that it does not name
MIN_TILE_SIZE = 64


def _parse_parts(value: Any) -> list[str]:
    """Return the detector parts named by a sequence or by "a+b", in the order of `PARTS`."""
    names = value if isinstance(value, list | tuple) else str(value).split("+")
    parts = {str(name).strip().lower() for name in names} - {"none"}
    for part in parts - set(PARTS):
        raise build_unknown_name_error("part", part, (*PARTS, "none"))
    return [part for part in PARTS if part in parts]


def _parse_frozen_modules(value: Any) -> list[str]:
    """Return parts as `_parse_parts` does, then layers by index. A lone number N means the first N layers."""
    if isinstance(value, int | str) and re.fullmatch(r"[0-9]{1,9}", str(value)):
        return [str(index) for index in range(min(int(value), MAX_FROZEN_LAYERS))]
    items = value if isinstance(value, list | tuple | range) else re.split(r"[+,]", str(value).strip("[]()"))
    names = [name for item in items[:MAX_FROZEN_LAYERS] if (name := str(item).strip(" '\""))]
    layers = [name for name in names if re.fullmatch(r"[0-9]{1,9}(\.\w+)*", name)]  # such as 23 or 23.cv2
    return _parse_parts([name for name in names if name not in layers]) + list(dict.fromkeys(layers))


def _format_device(value: Any) -> Any:
    """Return `device=` as text, from indices with or without brackets, or from a `torch.device`."""
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value).strip("[]()")
    if "-1" in text.replace(" ", "").split(","):
        raise PydanticCustomError("device", "expected GPU indices, because idle GPUs are not searched for")
    return text


def _coerce_to_string(value: Any) -> Any:
    """Convert paths, numbers and sequences to their command-line form; leave other values to validation."""
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return str(value) if isinstance(value, Path | int | float) else value


def _parse_tile_size(value: Any) -> Any:
    text = str(value).lower()
    if text in ("false", "0", "auto"):
        return "auto" if text == "auto" else False
    if not text.isdecimal() or int(text) < MIN_TILE_SIZE:
        raise YolonsaError(f"tile={value}: expected auto, False, or a size of at least {MIN_TILE_SIZE} pixels.")
    return int(text)


def _split_on_plus(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [item for item in str(value).split("+") if item != "none"]


def _parse_thresholds(value: Any) -> Any:
    """Parse `conf=`: a number, "auto", a mapping by class, or the text "helmet:0.4,vest:0.3,0.5"."""
    if isinstance(value, str) and value.lower() == "auto":
        return "auto"
    if isinstance(value, str) and ":" in value:
        items = (item.rpartition(":") for item in value.strip("{}").split(","))
        value = {name.strip(" '\"") or OTHER_CLASSES: number for name, _, number in items}
    with suppress(TypeError, ValueError, OverflowError):
        by_class = value if isinstance(value, dict) else {OTHER_CLASSES: value}
        numbers = {str(name): float(number) for name, number in by_class.items()}
        if all(0 <= number <= 1 for number in numbers.values()):
            return numbers if isinstance(value, dict) else numbers[OTHER_CLASSES]
    raise PydanticCustomError("conf", "expected a number from 0 to 1, auto, or numbers by class as in car:0.4,bus:0.3")


def _parse_classes(value: Any) -> Any:
    """Parse `classes=`: one name or index, a sequence, or the text "0,2" or "[0,2]"."""
    if isinstance(value, str):
        return [item.strip(" '\"") for item in value.strip("[]()").split(",") if item.strip()]
    return [value] if isinstance(value, int) else value


def _parse_image_shape(value: Any) -> Any:
    """Parse `imgsz=` of `export`: one size, or a height and a width as a sequence or as the text "384,640"."""
    with suppress(ValueError):
        sides = tuple(map(int, str(_coerce_to_string(value)).strip("[]()").split(",")))
        if len(sides) <= 2 and all(MIN_IMAGE_SIZE <= side <= MAX_IMAGE_SIZE for side in sides):
            return sides if len(sides) == 2 else sides[0]
    raise PydanticCustomError("imgsz", f"expected a size, or height,width, from {MIN_IMAGE_SIZE} to {MAX_IMAGE_SIZE}")


def _parse_precision(value: Any) -> Any:
    """Parse `quantize=`, with Ultralytics' aliases."""
    return PRECISIONS.get(str(value).lower(), value)


PLUS_SEPARATED = BeforeValidator(_split_on_plus)  # Accepts a list written as a+b.
FloatList = Annotated[list[float], PLUS_SEPARATED]
Parts = Annotated[list[Literal["backbone", "neck", "head"]] | str, BeforeValidator(_parse_parts)]
FrozenModules = Annotated[list[str] | str, BeforeValidator(_parse_frozen_modules)]
Text = Annotated[str, BeforeValidator(_coerce_to_string)]
DeviceText = Annotated[str, BeforeValidator(_format_device)]
BoolOrPath = Annotated[bool | Text, Field(union_mode="left_to_right")]
Fraction = Annotated[float, Field(ge=0, le=1)]
NonNegativeFloat = Annotated[float, Field(ge=0)]
PositiveFloat = Annotated[float, Field(gt=0)]
ScaleFactor = Annotated[float, Field(ge=1, le=16)]
NonNegativeInt = Annotated[int, Field(ge=0)]
PositiveInt = Annotated[int, Field(ge=1)]
ImageSize = Annotated[int, Field(ge=MIN_IMAGE_SIZE, le=MAX_IMAGE_SIZE)]
ImageShape = Annotated[int | tuple[int, int], PlainValidator(_parse_image_shape)]
Precision = Annotated[Literal[8, 16, 32], BeforeValidator(_parse_precision)]
Thresholds = Annotated[float | Literal["auto"] | dict[Any, float], PlainValidator(_parse_thresholds)]
ClassList = Annotated[list[int | str], Field(min_length=1), BeforeValidator(_parse_classes)]
TileSize = Annotated[Literal["auto", False] | int, BeforeValidator(_parse_tile_size)]
Metric = Literal["coco", "voc"]
