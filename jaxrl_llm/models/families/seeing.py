"""The families with a vision tower. Their text model belongs to one of the others."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Seeing:
    """A family with a vision tower."""

    architecture: str
    defaults: Mapping[str, Any]
    """For its text model."""
    prefixes: Mapping[str, str]
    """From the start of our name for a weight to that in its checkpoints."""
    text_module: str
    """The text model's place in transformers."""

    @property
    def classifier(self) -> str:
        """transformers has no such class, so only this library reads a reward model that sees."""
        return self.architecture.replace("ForConditionalGeneration", "ForSequenceClassification")


SEEING = {
    "idefics3": Seeing(
        "Idefics3ForConditionalGeneration",
        dict(model_type="llama"),
        {"model.": "model.text_model.", "tower.": "model."},
        "model.text_model.",
    ),
    "qwen2_5_vl": Seeing(
        "Qwen2_5_VLForConditionalGeneration",
        dict(model_type="qwen2", rope_theta=1e6, rms_norm_eps=1e-5, mrope_section=(16, 24, 24)),
        {"tower.": "visual."},
        "model.language_model.",
    ),
}
