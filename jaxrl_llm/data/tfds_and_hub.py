"""Rows from TensorFlow Datasets and from Hugging Face's `datasets`."""

import contextlib
import importlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxrl_llm.data import arrow
from jaxrl_llm.data.text_files import Rows
from jaxrl_llm.errors import UserError


class Opened(NamedTuple):
    """A data set of which no row has been read yet."""

    rows: Rows
    size: int
    identity: Any
    """It changes if the rows do."""


def from_tfds(source: str) -> Opened:
    """`tfds:NAME[:SPLIT]`, from `TFDS_DATA_DIR`. One that is not prepared there is downloaded."""
    import tensorflow_datasets as tfds

    name, split = _fields(source, "train")
    with contextlib.suppress(ImportError):  # Some data sets, such as gsm8k, are known only once they are imported.
        importlib.import_module(f"tensorflow_datasets.text.{name.partition('/')[0]}")
    with _explained(source):
        rows = tfds.data_source(name, split=split, builder_kwargs={"file_format": "array_record"})
        identity = _stamps(Path(rows.dataset_info.data_dir).glob("*"))
    return Opened(_placed(source, (_plain(rows[index]) for index in range(len(rows)))), len(rows), identity)


def from_hugging_face(source: str) -> Opened:
    """`hf:NAME[:SPLIT[:CONFIG]]`, where NAME is a hub id or a folder, which may be from `save_to_disk`."""
    try:
        import datasets
    except ImportError:
        raise UserError(f"'{source}' needs the package `datasets`. Run: pip install datasets") from None

    name, split, config = _fields(source, "train", "")
    with _explained(source):
        if any(Path(name, marker).is_file() for marker in ("state.json", "dataset_dict.json")):
            saved = datasets.load_from_disk(name)
            dataset = saved[split] if isinstance(saved, dict) else saved
        else:
            dataset = datasets.load_dataset(name, config or None, split=split)
        tables = dataset.with_format("arrow").iter(256)
        decode = dataset.features.decode_example
        identity = _stamps(Path(file["filename"]) for file in dataset.cache_files)
    rows = (arrow.without_padding(decode(row)) for table in tables for row in arrow.rows_of(table))
    return Opened(_placed(source, rows), len(dataset), identity)


def _stamps(paths: Iterable[Path]) -> list[tuple[str, int, int]]:
    """Both libraries write a data set's files once, so their names, sizes and times identify it."""
    return [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in sorted(paths)]


def _fields(source: str, *defaults: str) -> list[str]:
    """A slice such as "train[:100]" may hold a colon."""
    _, *found = (x.replace("\0", ":") for x in _masked_slices(source).split(":"))
    if not 1 <= len(found) <= 1 + len(defaults):
        raise UserError(f"Cannot read '{source}'. Write tfds:NAME:SPLIT, or hf:NAME:SPLIT:CONFIG.")
    return [*found, *defaults[len(found) - 1 :]]


def _masked_slices(source: str) -> str:
    before, bracket, rest = source.partition("[")
    inside, closing, after = rest.partition("]")
    return before + bracket + inside.replace(":", "\0") + closing + after


@contextlib.contextmanager
def _explained(source: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Both libraries raise many unrelated types.
        reason = str(error).strip().partition("\n")[0][:300]
        raise UserError(
            f"Cannot load '{source}' ({type(error).__name__}: {reason}). Check the name and the split."
        ) from error


def _placed(source: str, rows: Iterable[Any]) -> Rows:
    with _explained(source):
        yield from ((f"{source}, row {number}", row) for number, row in enumerate(rows, 1))


def _plain(value: Any) -> Any:
    """TFDS gives text as bytes, and lists as arrays."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, np.float32):
        return float(str(value))
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist())
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value
