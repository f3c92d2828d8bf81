"""Vision towers: from the pixels of each image token to its embedding. Weights keep their checkpoints' names."""

import abc
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from jaxrl_llm.data.image_formats import ImageFormat, Tiles
from jaxrl_llm.errors import require
from jaxrl_llm.kernels import Kernels, TokenIds, project, round_up
from jaxrl_llm.models import trees
from jaxrl_llm.models.network import Weight
from jaxrl_llm.models.rope import Rotation
from jaxrl_llm.types import Images, Params, Span

TOWER = "tower"
"""The key of its weights among a policy's."""

_BLOCK = 256
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
}


@dataclass(frozen=True, eq=False)
class Tower(abc.ABC):
    config: Mapping[str, Any]
    """The checkpoint's `vision_config`."""
    format: ImageFormat
    outputs: int
    trained: bool

    @property
    def weights(self) -> Params:
        def describe(shape: tuple[int, ...]) -> Weight:
            return Weight(shape, (None, "embed") if len(shape) == 2 else (), self.trained, use=0)

        return trees.unflatten({tuple(name.split(".")): describe(shape) for name, shape in self._shapes().items()})

    def __call__(self, weights: Params, images: Images, kernels: Kernels) -> Float[Array, "... N D"]:
        """Each device takes one piece at a time. Those without an image come last, and are skipped."""
        *leading, room, side, _, _ = images.pixels.shape
        require(side == self.format.cell, "These images were cut for another model. Use models of one family.")
        size, rows = self._piece(room), kernels.layout.count("rows")
        is_real = (jnp.arange(room) < jnp.asarray(images.count)[..., None]).reshape(-1, size)
        order = jnp.argsort(~is_real[:, 0])

        def in_turns(x: Array, *shape: int) -> Array:
            x = jnp.asarray(x).reshape(-1, size, *shape)[order]
            x = jnp.pad(x, [(0, -len(x) % rows)] + [(0, 0)] * (x.ndim - 1))
            return x.reshape(-1, rows, size, *shape)

        def encode(pixels: Array, cells: Array, is_real: Array) -> Array:
            pixels, cells, is_real = kernels.layout.constrain((pixels, cells, is_real), "rows")
            colours = (pixels - np.array(self.format.mean, "f4")) / np.array(self.format.std, "f4")
            merged, patch = side // self.config["patch_size"], self.config["patch_size"]
            patches = colours.reshape(rows, size, merged, patch, merged, patch, 3).transpose(0, 1, 2, 4, 6, 3, 5)
            places = cells[:, :, None] * merged + np.array(list(np.ndindex(merged, merged)))
            found = self._encode(weights, patches.reshape(rows, size, merged**2, -1), places, is_real, kernels)
            return jnp.where(is_real[..., None], found, 0)

        @jax.checkpoint
        def turn(piece: tuple[Array, Array, Array]) -> Array:
            return jax.lax.cond(piece[2].any(), encode, lambda *_: jnp.zeros((rows, size, self.outputs)), *piece)

        with jax.named_scope("tower"):
            found = jax.lax.map(
                turn, (in_turns(images.pixels, side, side, 3), in_turns(images.cells, 2), in_turns(is_real))
            )
        return found.reshape(-1, size, self.outputs)[jnp.argsort(order)].reshape(*leading, room, self.outputs)

    @abc.abstractmethod
    def _shapes(self) -> dict[str, tuple[int, ...]]: ...

    @abc.abstractmethod
    def _piece(self, room: int) -> int:
        """How many tokens of a sequence are encoded together."""

    @abc.abstractmethod
    def _encode(
        self,
        weights: Params,
        patches: Float[Array, "R N M C"],
        places: Int[Array, "R N M 2"],
        is_real: Bool[Array, "R N"],
        kernels: Kernels,
    ) -> Float[Array, "R N D"]:
        """A token has M patches, each with its row and column in its picture."""


class Siglip(Tower):
    """Idefics3's and SmolVLM's, with the connector."""

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        width, inner, patch = (self.config[key] for key in ("hidden_size", "intermediate_size", "patch_size"))
        layer = {f"self_attn.{name}_proj": (width, width) for name in ("q", "k", "v", "out")}
        layer |= {"mlp.fc1": (inner, width), "mlp.fc2": (width, inner)}
        shapes: dict[str, Any] = {"embeddings.patch_embedding": (width, 3, patch, patch), "post_layernorm": (width,)}
        for number in range(self.config["num_hidden_layers"]):
            own: dict[str, Any] = {**layer, "layer_norm1": (width,), "layer_norm2": (width,)}
            shapes |= {f"encoder.layers.{number}.{name}": shape for name, shape in own.items()}
        shapes = _with_biases(shapes) | {"embeddings.position_embedding.weight": (self._side**2, width)}
        connector = (self.outputs, width * (self.format.cell // patch) ** 2)
        named = {f"vision_model.{name}": shape for name, shape in shapes.items()}
        return named | {"connector.modality_projection.proj.weight": connector}

    @property
    def _side(self) -> int:
        return self.config["image_size"] // self.config["patch_size"]

    def _piece(self, room: int) -> int:
        return self.format.bucket

    def _encode(self, weights: Params, patches: Array, places: Array, is_real: Array, kernels: Kernels) -> Array:
        config, model, (rows, size, _, _) = self.config, weights["vision_model"], patches.shape
        table = model["embeddings"]["position_embedding"]["weight"]
        x = _linear(patches, model["embeddings"]["patch_embedding"]) + table[places @ np.array([self._side, 1])]
        x = x.reshape(rows, -1, x.shape[-1])
        attend = _attention(kernels, jnp.zeros(x.shape[:2], jnp.int32), config["num_attention_heads"])

        def norm(x: Array, own: Params) -> Array:
            return _rms(x - x.mean(axis=-1, keepdims=True), own, config["layer_norm_eps"]) + own["bias"]

        @jax.jit
        def layer(x: Array, own: Params) -> Array:
            y, attention, mlp = norm(x, own["layer_norm1"]), own["self_attn"], own["mlp"]
            y = attend(*(_linear(y, attention[f"{name}_proj"]) for name in "qkv"), table.dtype)
            x += _linear(y, attention["out_proj"])
            y = _ACTIVATIONS[config["hidden_act"]](_linear(norm(x, own["layer_norm2"]), mlp["fc1"]))
            return kernels.layout.constrain(x + _linear(y, mlp["fc2"]), "rows")

        for number in range(config["num_hidden_layers"]):
            x = layer(x, model["encoder"]["layers"][str(number)])
        x = norm(x, model["post_layernorm"]).reshape(rows, size, -1)
        return _linear(x, weights["connector"]["modality_projection"]["proj"])


class Windowed(Tower):
    """Qwen2.5-VL's, with the merger. Most layers attend within windows, and positions are rotations."""

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        width, inner, patch = (self.config[key] for key in ("hidden_size", "intermediate_size", "patch_size"))
        merged = width * (self.format.cell // patch) ** 2
        layer = {"attn.qkv": (3 * width, width), "attn.proj": (width, width), "mlp.down_proj": (width, inner)}
        layer |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width)}
        own = _with_biases(layer) | {"norm1.weight": (width,), "norm2.weight": (width,)}
        shapes = {f"blocks.{n}.{name}": shape for n in range(self.config["depth"]) for name, shape in own.items()}
        shapes |= _with_biases({"merger.mlp.0": (merged, merged), "merger.mlp.2": (self.outputs, merged)})
        first = (width, 3, self.config["temporal_patch_size"], patch, patch)
        return shapes | {"merger.ln_q.weight": (width,), "patch_embed.proj.weight": first}

    def _piece(self, room: int) -> int:
        return room

    def _encode(self, weights: Params, patches: Array, places: Array, is_real: Array, kernels: Kernels) -> Array:
        config, (rows, size, merged, _), first = self.config, patches.shape, weights["patch_embed"]["proj"]["weight"]
        picture = jnp.cumsum((places[:, :, 0] == 0).all(axis=-1) & is_real, axis=1)
        down, across = jnp.moveaxis(places[:, :, 0] // (config["window_size"] // config["patch_size"]), -1, 0)
        window = (picture << 20) + (down << 10) + across
        order = jnp.argsort(jnp.where(is_real, window, 2**31 - 1), axis=1)  # So that most blocks can be skipped.

        def in_order(x: Array) -> Array:
            x = x[jnp.arange(rows)[:, None], order]
            return jnp.repeat(x, merged, axis=1) if x.ndim == 2 else x.reshape(rows, size * merged, -1)

        heads, width = config["num_heads"], config["hidden_size"] // config["num_heads"]
        frequencies = 1e4 ** -(np.arange(0, width // 2, 2) / (width // 2))
        rotate = Rotation.at(jnp.repeat(in_order(places), len(frequencies), axis=-1), np.tile(frequencies, 2).tolist())

        def layer(x: Array, own: Params, attend: Callable[..., Array]) -> Array:
            y = _linear(_rms(x, own["norm1"]), own["attn"]["qkv"]).reshape(*x.shape[:2], 3, heads, width)
            x += _linear(attend(rotate(y[:, :, 0]), rotate(y[:, :, 1]), y[:, :, 2], first.dtype), own["attn"]["proj"])
            y, mlp = _rms(x, own["norm2"]), own["mlp"]
            y = _ACTIVATIONS[config["hidden_act"]](_linear(y, mlp["gate_proj"])) * _linear(y, mlp["up_proj"])
            return kernels.layout.constrain(x + _linear(y, mlp["down_proj"]), "rows")

        whole, windowed = (
            jax.jit(functools.partial(layer, attend=_attention(kernels, in_order(jnp.where(is_real, x, -1)), heads)))
            for x in (picture, window)
        )
        # A still image is each frame of a short clip, so the frames' weights add up.
        x = _linear(in_order(patches), {"weight": first.astype(jnp.float32).sum(axis=2).astype(first.dtype)})
        for number in range(config["depth"]):
            x = (whole if number in config["fullatt_block_indexes"] else windowed)(x, weights["blocks"][str(number)])
        merger = weights["merger"]
        x = _linear(_rms(x, merger["ln_q"]).reshape(rows, size, -1), merger["mlp"]["0"])
        x = _linear(_ACTIVATIONS["gelu"](x), merger["mlp"]["2"])
        return x[jnp.arange(rows)[:, None], jnp.argsort(order, axis=1)]


_SIGLIP = dict(
    hidden_size=1152,
    intermediate_size=3072,
    num_hidden_layers=12,
    num_attention_heads=16,
    image_size=224,
    patch_size=32,
    hidden_act="gelu_pytorch_tanh",
    layer_norm_eps=1e-6,
)
_WINDOWED = dict(
    depth=32,
    hidden_size=3584,
    hidden_act="silu",
    intermediate_size=3420,
    num_heads=16,
    patch_size=14,
    temporal_patch_size=2,
    window_size=112,
    fullatt_block_indexes=(7, 15, 23, 31),
)


def make_tower(config: Mapping[str, Any], format: ImageFormat, outputs: int, trained: bool, source: str) -> Tower:
    """From a whole `config.json`, with transformers' defaults for what that leaves out."""
    own = (_SIGLIP if isinstance(format, Tiles) else _WINDOWED) | (config.get("vision_config") or {})
    require(
        own["hidden_act"] in _ACTIVATIONS,
        f"The vision tower of '{source}' has the unsupported activation '{own['hidden_act']}'.",
    )
    if not isinstance(format, Tiles):
        return Windowed(own, format, outputs, trained)
    require(
        format.tile == own["image_size"],
        f"'{source}' cuts tiles of {format.tile} pixels, but its tower takes {own['image_size']}. Restore its files.",
    )
    return Siglip(own, format, outputs, trained)


def _with_biases(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
    return {
        f"{name}.{kind}": x for name, shape in shapes.items() for kind, x in (("weight", shape), ("bias", shape[:1]))
    }


def _linear(x: Array, own: Params) -> Array:
    return project(x, own["weight"].reshape(len(own["weight"]), -1)) + own.get("bias", 0)


def _rms(x: Array, own: Params, eps: float = 1e-6) -> Array:
    return x * jax.lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True) + eps) * own["weight"]


def _attention(kernels: Kernels, groups: Int[Array, "R L"], heads: int) -> Callable[..., Array]:
    """Each patch sees its whole group. That is the trainer's packed attention with all positions equal."""
    (rows, length), backend = groups.shape, replace(kernels.backend, kernels="xla", attention=_BLOCK)
    spare = (0, 0), (0, round_up(length, min(_BLOCK, length)) - length)
    groups = jnp.pad(groups, spare, constant_values=-1)
    packed = Kernels(kernels.layout, backend).packed_attention(TokenIds(groups, groups * 0 - 1, groups * 0))

    def attend(query: Array, key: Array, value: Array, dtype: Any) -> Array:
        query, key, value = (
            jnp.pad(x.reshape(rows, length, heads, -1), (*spare, (0, 0), (0, 0))) for x in (query, key, value)
        )
        dtype, query = (
            jnp.float32 if backend.float32_activations else dtype,
            query[:, :, :, None] * query.shape[-1] ** -0.5,
        )
        found, _ = packed(query.astype(dtype), key.astype(dtype), value.astype(dtype), None, Span())
        return found[:, :length].reshape(rows, length, -1)

    return attend
