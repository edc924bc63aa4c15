"""Loads two-domain data files, Ultralytics data files and plain target directories."""

import os
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import BeforeValidator, Field

from yolonsa import files
from yolonsa.class_names import normalise_name
from yolonsa.config import BaseConfig, Text
from yolonsa.datasets.demo.dataset import get_cached_dataset
from yolonsa.datasets.domain import Domain
from yolonsa.datasets.domain_config import ClassList, DomainConfig
from yolonsa.datasets.inventory import Inventory
from yolonsa.datasets.io.path_matching import list_path_suffixes, normalise_path
from yolonsa.datasets.layout import is_inside
from yolonsa.datasets.video.decoding import is_video
from yolonsa.errors import YolonsaError, build_unknown_name_error


def _parse_sources(value: Any) -> list[DomainConfig]:
    """`source` is one mapping of keys, or a list of them."""
    entries = value if isinstance(value, list) else [value] * (value is not None)
    configs = []
    for title, entry in zip(_list_source_titles(len(entries)), entries, strict=True):
        if not isinstance(entry, dict):
            raise YolonsaError(f"{title} should be a mapping such as {{format: coco, path: renders}}, got {entry!r}.")
        try:
            configs.append(DomainConfig.model_validate(entry))
        except YolonsaError as error:
            raise YolonsaError(f"{title}: {error}") from None
    return configs


def _list_source_titles(source_count: int) -> list[str]:
    return ["source"] if source_count == 1 else [f"source {index + 1}" for index in range(source_count)]


class DataFile(BaseConfig):
    """The top-level keys of a data file."""

    names: ClassList = Field(description="the classes to learn")
    path: Text = Field(".", description="base directory of the domains' paths")
    source: Annotated[list[DomainConfig], BeforeValidator(_parse_sources)] = Field(
        [], description="the labelled domain: one dataset, or a list"
    )
    target: DomainConfig | None = Field(None, description="the domain to adapt to")
    background: bool | None = Field(None, description="the default of both domains' background")
    drawn: bool = Field(False, description="the images are drawn, and figures from them are marked so")
    draw: dict[str, int] | None = Field(None, description="draw the demo's scenes: image counts and a seed")


@dataclass(frozen=True)
class DomainPair:
    """The datasets of the source, the target, and the class `names` that their records index."""

    names: list[str]
    sources: list[Domain]
    target: Domain | None
    drawn: bool = False

    @property
    def source(self) -> Domain | None:
        """The first of `sources`, if any."""
        return self.sources[0] if self.sources else None

    @property
    def domains(self) -> list[Domain]:
        """The sources and the target, where given."""
        return [*self.sources, *([self.target] if self.target else [])]

    @property
    def domains_by_role(self) -> dict[str, list[Domain]]:
        """The datasets of "source" and "target", where given."""
        return {role: list(domains) for role, domains in groupby(self.domains, lambda domain: domain.role)}


def load_data(
    data: str | None,
    target: str | None = None,
    root: str | None = None,
    names: list[str] | None = None,
    working_directory: Path | None = None,
) -> DomainPair:
    """Open a data file.

    Args:
        data: Path or built-in name of the data file; None if only `target` is needed.
        target: Directory, video or data file that replaces the file's target domain.
        root: Directory that replaces the file's base directory.
        names: A trained model's classes, onto which labels are mapped instead of the file's `names`.
        working_directory: Replaces the process's working directory for `root` and for the paths inside a data file.

    Returns:
        Both domains. No label has been read yet.
    """
    working_directory = working_directory or Path.cwd()
    if data is None:
        if target is None or names is None:
            raise YolonsaError("data= is required: a data file, or a built-in one such as data=demo.yaml.")
        parsed = _ParsedFile(DataFile.model_construct(names=list(names)), working_directory)
    else:
        parsed = _read_data_file(data, root, working_directory)
    content = parsed.content
    output_names = list(names or content.names)
    sources = [
        parsed.create_domain("source", config, output_names, title)
        for config, title in zip(content.source, _list_source_titles(len(content.source)), strict=True)
    ]
    if target is None:
        domain = parsed.create_domain("target", content.target, output_names) if content.target else None
        return DomainPair(output_names, sources, domain, content.drawn)
    if sources and content.drawn:
        sources[0].reader.notes.add("The source is drawn data.")
    return DomainPair(output_names, sources, *_load_target(target, content, sources, output_names, working_directory))


@dataclass(frozen=True)
class _ParsedFile:
    content: DataFile
    base_directory: Path
    path: Path | None = None
    names_dataset_directory: bool = False  # whether `base_directory` is one dataset, as Ultralytics' `path` is

    def create_domain(self, role: str, config: DomainConfig, names: list[str], title: str | None = None) -> Domain:
        config = _inherit_background(config, self.content)
        domain = Domain(
            role, config, self.base_directory, self.content.names, names, self.names_dataset_directory, title=title
        )
        domain.reader.claim_file(str(self.path))
        return domain


def _inherit_background(config: DomainConfig, content: DataFile) -> DomainConfig:
    return config if config.background is not None else config.model_copy(update={"background": content.background})


def _read_data_file(data: str, root: str | None, working_directory: Path) -> _ParsedFile:
    file = files.find_config_file("data", _find_data_file(Path(data).expanduser()) or data)
    keys = {str(key): value for key, value in files.read_yaml(file).items()}
    is_builtin = file in map(Path.resolve, files.list_builtin_configs("data").values())
    base_directory = working_directory if is_builtin else file.parent
    is_ultralytics = not keys.keys() & {"source", "target"} or "train" in keys
    try:
        if not is_ultralytics:
            _check_unique_source_keys(file)
        content = DataFile(
            **(_convert_ultralytics_keys(keys, base_directory, working_directory) if is_ultralytics else keys)
        )
        _validate_names(content.names)
        if content.target and content.target.weight != 1:
            raise YolonsaError("weight: is for the entries of a source: list. Remove it from target:.")
    except YolonsaError as error:
        raise YolonsaError(f"{file}: {error}") from None
    if root is not None:
        return _ParsedFile(content, Path(os.path.abspath(working_directory / normalise_path(root))), file)
    if content.draw is not None:
        return _ParsedFile(content, get_cached_dataset(content.draw), file)
    directory = base_directory / normalise_path(content.path)
    return _ParsedFile(content, directory, file, is_ultralytics and directory != base_directory)


def _check_unique_source_keys(file: Path) -> None:
    """YAML keeps the last of two equal keys, so a second `source:` or a missing dash would silently drop a source."""
    document = yaml.compose(file.read_bytes(), yaml.SafeLoader)
    assert document
    sources = [node for key, node in document.value if key.value == "source"]
    if len(sources) > 1:
        raise YolonsaError("source: is given twice. List the datasets under one source:, each after a dash.")
    for entry in (entry for node in sources for entry in (node.value if node.id == "sequence" else [node])):
        keys = [key for key, _ in entry.value] if entry.id == "mapping" else []
        for index, key in enumerate(keys):
            if key.value in (earlier.value for earlier in keys[:index]):
                line = key.start_mark.line + 1
                raise YolonsaError(f"line {line} repeats {key.value}: of one source. Start each source with a dash.")


def _convert_ultralytics_keys(keys: dict[str, Any], base_directory: Path, working_directory: Path) -> dict[str, Any]:
    """Convert an Ultralytics data file to a source domain. Other keys, including `download`, are ignored."""
    val = keys.get("val") or keys.get("valid") or keys.get("validation")
    if not keys.get("train") and not val:
        raise YolonsaError("a data file needs source: and target:, or train: and val: as in Ultralytics.")
    if "kpt_shape" in keys:
        raise YolonsaError("this is a pose dataset. Export its boxes alone.")
    names = keys.get("names") or []
    if isinstance(names, list | dict) and names and keys.get("nc") not in (None, len(names), str(len(names))):
        raise YolonsaError(f"nc: is {keys['nc']}, but names: lists {len(names)} classes. Make them agree.")
    # `path` is often from another machine, or starts from the working directory or a directory of datasets.
    path = normalise_path(str(keys.get("path") or "."))
    candidates = [
        base_directory / path,
        working_directory / path,
        base_directory / "datasets" / path,
        *(base_directory / tail for tail in list_path_suffixes(path)[1:]),
        base_directory,
    ]
    directory = next(candidate for candidate in candidates if candidate.is_dir())
    source = {"train": keys.get("train") or None, "val": val or None, "test": keys.get("test") or None, "names": names}
    return {"names": names, "path": os.path.abspath(directory), "source": source, "background": keys.get("background")}


def _validate_names(names: list[str]) -> None:
    if not names:
        raise YolonsaError("names: should list the classes, as in names: [helmet, person].")
    keys = [normalise_name(name) for name in names]
    if len(set(keys)) < len(keys):
        duplicate = next(name for name, key in zip(names, keys, strict=True) if keys.count(key) > 1)
        raise YolonsaError(f"names: lists '{duplicate}' twice. Classes match by name, so names must be unique.")


def _find_data_file(directory: Path) -> Path | None:
    return next((file for name in ("data.yaml", "dataset.yaml") if (file := directory / name).is_file()), None)


def _load_target(
    target: str, content: DataFile, sources: list[Domain], names: list[str], working_directory: Path
) -> tuple[Domain, bool]:
    """Return the domain that `target=` names, and whether its images are drawn."""
    path = Path(target).expanduser()
    if path.is_dir():
        file = _find_data_file(path)
        keys = {str(key): value for key, value in files.read_yaml(file).items()} if file else {}
        if keys.keys().isdisjoint({"source", "target", "train", "val", "valid", "validation"}):
            return _load_directory(path, file, keys, content, sources, names), False
    elif is_video(path.name) and path.exists():
        config = _inherit_background(DomainConfig(format="auto", train=[path.name]), content)
        return Domain("target", config, path.parent, content.names, names), False
    elif path.suffix.lower() not in (".yaml", ".yml"):
        if path.exists():
            raise YolonsaError(f"target={target} should be a directory of images, a video or a .yaml data file.")
        siblings = [str(directory) for directory in path.parent.glob("*") if directory.is_dir()]
        if siblings and not is_video(path.name):
            raise build_unknown_name_error("target directory", target, siblings)
        raise YolonsaError(f"target={target} does not exist.")
    parsed = _read_data_file(target, None, working_directory)
    configs = [parsed.content.target] if parsed.content.target else parsed.content.source
    if len(configs) != 1:
        cause = f"lists {len(configs)} sources" if configs else "describes no images"
        raise YolonsaError(f"target={target} {cause}. Give it a target: or a train: key.")
    domain = parsed.create_domain("target", configs[0], names)
    domain.config = _inherit_background(domain.config, content)
    if domain.infers_splits:
        domain.reader.inventory.excluded_directories.update(_list_nested_directories(sources, domain.reader.root))
    return domain, parsed.content.drawn


def _list_nested_directories(sources: list[Domain], target_directory: Path) -> list[str]:
    """Return the directories of `sources` that lie inside `target_directory`."""
    root = os.path.abspath(target_directory)
    return [
        path
        for source in sources
        if is_inside(str(source.reader.root), root) or is_inside(root, str(source.reader.root))
        for path in source.list_directories()
        if path != root and is_inside(path, root)
    ]


def _load_directory(
    directory: Path, file: Path | None, keys: dict[str, Any], content: DataFile, sources: list[Domain], names: list[str]
) -> Domain:
    """Return the target in `directory`. Its data `file`, if any, names no splits and holds the domain's `keys`."""
    try:
        config = DomainConfig(**{"format": "auto"} | {key: value for key, value in keys.items() if key != "nc"})
    except YolonsaError as error:
        raise YolonsaError(f"{file}: {error}") from None
    excluded = _list_nested_directories(sources, directory)
    config = _inherit_background(config, content)
    domain = Domain("target", config, directory, content.names, names, inventory=Inventory(excluded))
    if file:
        domain.reader.claim_file(os.path.abspath(file))
    return domain
