"""Locking the output directory of a run or a sweep, and finding the one that `resume=` refers to."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

from filelock import FileLock, Timeout

from yolonsa.errors import YolonsaError
from yolonsa.escaping import format_command
from yolonsa.files import read_yaml

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DirectoryKind:
    """A kind of resumable output directory.

    Attributes:
        noun: What messages call it, such as "run" or "sweep".
        verb: The command that resumes it. It is also the directory's default name.
        definition_file: The file that every such directory holds, and that resuming reads.
        result_file: The file that marks it as finished.
    """

    noun: str
    verb: str
    definition_file: str
    result_file: str


RUN_DIRECTORY_KIND = DirectoryKind("run", "train", "config.yaml", "metrics.json")


@contextmanager
def lock_directory(directory: Path, kind: DirectoryKind) -> Iterator[None]:
    """Hold the exclusive lock of `directory`, and give the resume command if the block is interrupted.

    Args:
        directory: The output directory. It is created if it does not exist.
        kind: Supplies the words of the messages.

    Raises:
        YolonsaError: Another process holds the lock, or the block raised an `OSError`, such as a full disk.
    """
    command = format_command(kind.verb, resume=directory)
    directory.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(directory / ".lock", timeout=0):
            yield
    except Timeout as error:
        raise YolonsaError(
            f"Another process is using the {kind.noun} in {directory}. Wait for it to finish, or stop it."
        ) from error
    except OSError as error:
        raise YolonsaError(f"{error}. The saved state is intact. To resume: {command}") from error
    except KeyboardInterrupt:
        logger.info("Interrupted. To resume: %s", command)
        raise


def find_resume_directory(
    kind: DirectoryKind, resume: bool | str, project: str, name: str | None, allow_empty: bool = False
) -> Path:
    """Return the directory that `resume=` refers to.

    Args:
        kind: The kind of directory to find.
        resume: A path, or True for the only unfinished directory that was started with this `name`, such as NAME2.
            Without `name`, one with another name is accepted too. If none is unfinished, True means PROJECT/NAME.
        project: The value of `project=`.
        name: The value of `name=`.
        allow_empty: Also accept a directory whose process was killed before it wrote `kind.definition_file`.

    Raises:
        YolonsaError: No directory matches, or several do.
    """
    project_directory = Path(project).expanduser()
    default_directory = project_directory / (name or kind.verb)
    unfinished = sorted(
        path.parent
        for path in default_directory.parent.glob(f"*/{kind.definition_file}")
        if not path.with_name(kind.result_file).exists()
    )
    directory = Path(resume).expanduser() if isinstance(resume, str) else default_directory
    if allow_empty and directory.is_dir() and all(path.name.startswith(".") for path in directory.iterdir()):
        return directory
    if resume is True and not (name and directory in unfinished):
        matches = [path for path in unfinished if re.fullmatch(rf"{re.escape(directory.name)}\d*", path.name)]
        if name:  # the digits may be part of another run's name: exp12 is not a repetition of exp1
            matches = [path for path in matches if _read_stored_name(path / kind.definition_file) in (name, None)]
        else:
            matches = matches or unfinished
        if len(matches) > 1:
            raise YolonsaError(
                f"Several {kind.noun}s are unfinished: {', '.join(map(str, matches))}. Use resume=DIRECTORY."
            )
        directory = matches[0] if matches else directory
    if (directory / kind.definition_file).is_file():
        return directory
    siblings = [str(path.parent) for path in directory.parent.glob(f"*/{kind.definition_file}")]
    if unfinished:
        hint = f"Unfinished {kind.noun}s: {', '.join(map(str, unfinished))}."
    elif closest := get_close_matches(str(directory), siblings, n=1):
        hint = f"Did you mean '{closest[0]}'?"
    else:
        hint = f"Set resume= to the directory that holds {kind.definition_file}."
    raise YolonsaError(f"There is no {kind.noun} to resume in {directory}. {hint}")


def _read_stored_name(definition_path: Path) -> str | None:
    return read_yaml(definition_path).get("keys", {}).get("name")
