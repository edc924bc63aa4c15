"""The command line: `yolonsa VERB key=value ...`."""

import sys
from io import TextIOWrapper

from yolonsa import __version__, api
from yolonsa.config import BaseConfig, CheckConfig, ExportConfig, LabelConfig, PredictConfig, TrainConfig, ValConfig
from yolonsa.errors import YolonsaError, build_unknown_name_error
from yolonsa.escaping import escape_lines
from yolonsa.experiments.sweep.keys import SweepConfig
from yolonsa.files import list_builtin_configs

VERBS: dict[str, type[BaseConfig]] = {
    "train": TrainConfig,
    "compare": SweepConfig,
    "sweep": SweepConfig,
    "check": CheckConfig,
    "val": ValConfig,
    "predict": PredictConfig,
    "label": LabelConfig,
    "export": ExportConfig,
}
HELP_FLAGS = {"-h", "--help", "help"}
ULTRALYTICS_TASKS = {"detect", "segment", "semantic", "depth", "classify", "pose", "obb"}
ULTRALYTICS_MODES = {"track", "benchmark"}  # those that are not verbs


def main(arguments: list[str] | None = None) -> int:
    """Run one command.

    Args:
        arguments: The verb and its `key=value` arguments; by default `sys.argv[1:]`.

    Returns:
        The exit status: 0 on success, 1 after a reported error, 130 after Ctrl-C or a termination signal.
    """
    verb, *verb_arguments = _move_verb_first(sys.argv[1:] if arguments is None else arguments) or ["help"]
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The stream's encoding may not cover all class names.
    try:
        if verb in HELP_FLAGS:
            print(_format_overview())
        elif verb in ("--version", "version"):
            print(__version__)
        elif verb in ULTRALYTICS_MODES:
            raise YolonsaError(f"yolonsa has no verb {verb}. Run yolo {verb} on the weights.")
        elif verb not in VERBS:
            raise build_unknown_name_error("verb", verb, VERBS)
        elif HELP_FLAGS & set(verb_arguments):
            print(_format_verb_help(verb))
        else:
            getattr(api, verb)(**_parse_key_values(verb_arguments))
    except (YolonsaError, OSError) as error:
        print(escape_lines(f"Error: {error}"), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _move_verb_first(arguments: list[str]) -> list[str]:
    """Rewrite Ultralytics' `detect train ...` and `mode=train ...` as `train task=detect ...` and `train ...`."""
    arguments = [f"task={argument}" if argument in ULTRALYTICS_TASKS else argument for argument in arguments]
    for index, argument in enumerate(arguments):
        if "=" not in argument or argument.startswith("mode="):
            return [argument.removeprefix("mode="), *arguments[:index], *arguments[index + 1 :]]
    return [] if arguments == ["task=detect"] else arguments


def _parse_key_values(verb_arguments: list[str]) -> dict[str, str]:
    keys: dict[str, str] = {}
    for argument in verb_arguments:
        key, separator, value = argument.partition("=")
        if not separator or not value:
            raise YolonsaError(
                f"'{argument}' is not key=value. Write it with no spaces, as in imgsz=640 or seed=0,1,2."
            )
        if key in keys:
            raise YolonsaError(f"{key}= is given twice. Keep one.")
        keys[key] = value
    return keys


def _format_overview() -> str:
    verbs = "\n".join(f"  {verb:9}{getattr(api, verb).__doc__}" for verb in VERBS)
    return (
        f"Usage: yolonsa VERB key=value ...\n\n{verbs}\n\n"
        f"Schemes: {', '.join(list_builtin_configs('scheme'))}\n"
        f"Data files: {', '.join(f'{name}.yaml' for name in list_builtin_configs('data'))}\n\n"
        "Try: yolonsa train data=demo.yaml scheme=ycsvr model=yolo-mnv3s imgsz=256 time=0.06\n"
        "The keys of a verb: yolonsa VERB --help"
    )


def _format_verb_help(verb: str) -> str:
    lines = [f"yolonsa {verb}: {getattr(api, verb).__doc__}\n"]
    lines += [f"  {f'{key}={default}':30}{description}" for key, default, description in VERBS[verb].list_help_rows()]
    if VERBS[verb] is SweepConfig:
        lines.append("\nEvery key of train is accepted too, and any may be a list: seed=0,1,2")
    return "\n".join(lines)
