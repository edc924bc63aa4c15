"""Write keys.md from the configuration: `python docs/keys.py`."""

from pathlib import Path

from yolonsa.cli import VERBS
from yolonsa.config import BaseConfig, RunConfig, StageConfig
from yolonsa.schemes import SchemeFile, Stage

INTRODUCTION = """# Keys

`python docs/keys.py` writes this page from the configuration, and `yolonsa VERB --help` prints the same.
Write `key=value` with no spaces. A [scheme](schemes.md) may set a stage's keys to other values than these defaults.
"""


def format_table(keys: type[BaseConfig], excluded: type[BaseConfig] = BaseConfig) -> str:
    """Return a Markdown table of the fields of `keys` that `excluded` does not have."""
    rows = ["| key | default | meaning |", "|---|---|---|"]
    for key, default, meaning in keys.list_help_rows():
        if key not in excluded.model_fields:
            default_text = "required" if keys.model_fields[key].is_required() else default and f"`{default}`"
            rows.append(f"| `{key}` | {default_text} | {meaning} |")
    return "\n".join(rows)


def format_page() -> str:
    """Return the text of keys.md."""
    sections = {
        "train": format_table(RunConfig),
        "Keys of a stage": f"{StageConfig.__doc__}\n\n{format_table(StageConfig)}",
        "Keys of a scheme file": f"{format_table(SchemeFile)}\n\nEach of its stages also takes:\n\n"
        + format_table(Stage, StageConfig),
        "compare and sweep": f"Every key of `train`, as a value or a list, and:\n\n{format_table(VERBS['sweep'])}",
    }
    sections |= {verb: format_table(keys) for verb, keys in VERBS.items() if verb not in ("train", "compare", "sweep")}
    return INTRODUCTION + "".join(f"\n## {title}\n\n{text}\n" for title, text in sections.items())


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(format_page(), encoding="utf-8")
