"""The temporary directory in which an export is written and verified before it is moved to its output path."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from yolonsa.config import ExportConfig
from yolonsa.errors import YolonsaError
from yolonsa.files import write_atomically

CONVERTER_LOGGERS = ("nncf", "ultralytics")


@contextmanager
def open_staging_directory(output_directory: Path, config: ExportConfig) -> Iterator[Path]:
    """Yield a hidden temporary directory in `output_directory`. Any exception becomes a one-line `YolonsaError`."""
    try:
        with TemporaryDirectory(prefix=".export-", dir=output_directory) as staging_directory:
            yield Path(staging_directory)
    except YolonsaError:
        raise
    except ImportError as error:
        raise YolonsaError(f"format={config.format} requires {error.name or error}. Install it with pip.") from error
    except OSError as error:
        raise YolonsaError(
            f"Cannot write the export to {output_directory}: {error}. Copy the weights to a writable directory."
        ) from error
    except Exception as error:  # converters and runtimes share no exception type
        cause = " ".join(str(error).split())[:300]
        keys = [f"{key}={value}" for key in ("opset", "quantize", "dynamic", "nms") if (value := getattr(config, key))]
        advice = f"Try without {' or '.join(keys)}." if keys else "Try another format."
        raise YolonsaError(f"The {config.format} export failed, and no file was kept: {cause}. {advice}") from error


def publish_export(staged_path: Path, path: Path) -> None:
    """Move a file or directory to `path`. An existing directory keeps the files that `staged_path` does not have."""
    if staged_path.is_file():
        with write_atomically(path) as temporary_path:
            staged_path.replace(temporary_path)
    elif path.exists():
        for file in staged_path.iterdir():
            publish_export(file, path / file.name)
    else:
        staged_path.rename(path)


@contextmanager
def suppress_converter_warnings() -> Iterator[None]:
    """Suppress Python warnings, and the records of `CONVERTER_LOGGERS` below ERROR, within the context.

    Tracers warn about every value that they might freeze. `verify_outputs` detects those that matter.
    """

    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        # A filter, because these libraries reset the level of their logger when they are imported.
        for converter_logger in map(logging.getLogger, CONVERTER_LOGGERS):
            converter_logger.addFilter(is_error)
            stack.callback(converter_logger.removeFilter, is_error)
        yield
