"""The files of a Hugging Face model, on the hub or in a folder."""

import errno
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
import huggingface_hub.errors
import numpy as np
import safetensors

from jaxrl_llm.data.json_files import read_json
from jaxrl_llm.errors import UserError, require
from jaxrl_llm.models import heads, trees
from jaxrl_llm.models.policy import VALUE_HEAD, Policy
from jaxrl_llm.models.towers import TOWER

INDEX_FILE = "model.safetensors.index.json"
HEAD_FILES = {VALUE_HEAD: "value_head.safetensors", heads.GATE: "gate.safetensors"}
"""The heads that transformers does not know lie in files of their own."""
DESCRIPTION = [
    "config.json",
    "generation_config.json",
    "tokenizer*.json",
    "*.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    "*processor_config.json",
    "vocab.json",
    "merges.txt",
]
_LASTING = (
    huggingface_hub.errors.RepositoryNotFoundError,
    huggingface_hub.errors.RevisionNotFoundError,
    huggingface_hub.errors.HFValidationError,
)


def fetch(name: str | Path, patterns: list[str]) -> Path:
    """The folder `name`, or one with the hub model's files that match `patterns`. Its subfolders are left out."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder
    if (named := hub_id(name)) is None:
        raise UserError(f"There is no model folder '{name}'. Give a folder, or a hub id such as 'owner/model'.")
    repository, revision = named
    try:
        return Path(
            huggingface_hub.snapshot_download(
                repository, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]
            )
        )
    except Exception as error:  # The hub's client raises many unrelated types, its HTTP library's among them.
        reason = str(error).strip().partition("\n")[0]
        is_lasting = isinstance(error, _LASTING) or getattr(error, "errno", None) == errno.ENOSPC
        raise UserError(
            f"The model '{name}' is not a folder, and could not be fetched from the Hugging Face hub ({reason}). "
            "Check the name and the connection; a gated model also needs HF_TOKEN."
            + " This may pass, so try again."
            * (not is_lasting)  # tpu/worker.sh looks for these words.
        ) from error


def hub_id(name: str | Path) -> tuple[str, str | None] | None:
    """The repository and any revision in a name like `owner/model@revision`; None for a path."""
    match = re.fullmatch(r"(\w[\w.-]*(?:/[\w.-]+)?)(?:@(\w[\w./-]*))?", name) if isinstance(name, str) else None
    return (match[1], match[2]) if match and not Path(name).exists() else None


def has_file(name: str | Path, file: str) -> bool:
    """Whether this machine has that file of a model, in its folder or in the hub's cache."""
    if (named := hub_id(name)) is None:
        return (Path(name).expanduser() / file).exists()
    return isinstance(huggingface_hub.try_to_load_from_cache(named[0], file, revision=named[1]), str)


def read_config(folder: Path, name: str | Path) -> dict:
    path = folder / "config.json"
    require(path.is_file(), f"'{name}' has no config.json. Give a Hugging Face model's folder or id.")
    return read_json(path)


def copy_description(policy: Policy, folder: Path) -> None:
    """Copies the model's config and tokenizer files: all that `load_policy` reads."""
    if policy.folder is None:
        raise UserError("A wrapped model has no Hugging Face files. Put its weights back with `nnx.update`.")
    folder.mkdir(parents=True, exist_ok=True)
    for pattern in DESCRIPTION:
        for file in policy.folder.glob(pattern):
            shutil.copyfile(file, folder / file.name)


class WeightPlace(NamedTuple):
    """Where a weight lies in a model's files."""

    path: Path
    name: str
    shape: tuple[int, ...]
    expert: int | None = None
    """If the array has all experts' matrices: which of them."""
    first_row: int = 0

    def read(self, part: tuple[slice, ...]) -> np.ndarray:
        with safetensors.safe_open(self.path, "numpy") as file:
            array = file.get_slice(self.name)
            if self.expert is None:
                return array[part]
            start, stop, _ = part[0].indices(self.shape[0])
            return array[self.expert : self.expert + 1, self.first_row + start : self.first_row + stop, part[1]][0]


def is_stacked(keys: trees.Keys) -> bool:
    """Whether a weight holds a matrix for each expert."""
    return "experts" in keys


def stored_names(keys: trees.Keys, shape: tuple[int, ...]) -> list[str]:
    """A weight's name in safetensors files; for stacked experts, the name of each one's matrix."""
    if not is_stacked(keys):
        return [trees.dotted(keys)]
    return [trees.dotted((*keys[:-2], expert, *keys[-2:])) for expert in range(shape[0])]


def weight_files(folder: Path, name: str | Path) -> dict[str, WeightPlace]:
    """Where each weight is, by our name for it."""
    index, single = folder / INDEX_FILE, folder / "model.safetensors"
    require(single.is_file() or index.is_file(), f"'{name}' has no model.safetensors. Save its weights as safetensors.")
    paths = {single} if single.is_file() else {folder / file for file in read_json(index)["weight_map"].values()}
    files: dict[str, WeightPlace] = {}
    for path in (*paths, *(path for file in HEAD_FILES.values() for path in folder.glob(file))):
        try:
            with safetensors.safe_open(path, "numpy") as file:
                for key in file.keys():  # noqa: SIM118
                    files |= _matrices_in(WeightPlace(path, key, tuple(file.get_slice(key).get_shape())))
        except (OSError, safetensors.SafetensorError) as error:
            raise UserError(f"Cannot read the weights in {path} ({error}). Download or copy the file again.") from error
    return {key: place for key, place in files.items() if not re.search("vision_tower|multi_modal_projector", key)}


def _matrices_in(array: WeightPlace) -> dict[str, WeightPlace]:
    """The array by our name. Some checkpoints have all experts in one, with their gate and up matrices joined."""
    start, _, last = our_name(array.name).rpartition(".experts.")
    parts = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}.get(last)
    if parts is None or len(array.shape) != 3:
        return {our_name(array.name): array}
    rows = array.shape[1] // len(parts)
    return {
        f"{start}.experts.{expert}.{part}.weight": array._replace(
            shape=(rows, array.shape[2]), expert=expert, first_row=number * rows
        )
        for expert in range(array.shape[0])
        for number, part in enumerate(parts)
    }


def their_name(name: str, prefixes: Mapping[str, str]) -> str:
    return next((new + name.removeprefix(old) for old, new in prefixes.items() if name.startswith(old)), name)


def our_name(key: str) -> str:
    """Models with a vision tower keep it, and their text model, under one of several prefixes."""
    key = re.sub(r"^(model\.)?visual\.|^model\.(?=vision_model|connector)", f"{TOWER}.", key)
    return re.sub(r"^model\.(language|text)_model\.", "model.", key.removeprefix("language_model."))
