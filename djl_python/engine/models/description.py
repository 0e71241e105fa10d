"""A decoder as data. A family's file builds one from `config.json`, and `engine.program` turns it into operations.

Names are those of the checkpoint's modules and tensors, without the prefix that the whole decoder has.
"""

import dataclasses
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import TypeAlias, TypeVar

from djl_python.engine.errors import Unsupported
from djl_python.engine.kernels.activations import Activation
from djl_python.engine.kernels.memory import Floats
from djl_python.engine.weights.linear import Linear

Kind = TypeVar("Kind")


@dataclass(frozen=True)
class Norm:
    """An RMS norm, or a LayerNorm. Over more entries than `size`, as over a row of heads, it repeats."""

    weight: str | None  # the tensor
    size: int
    epsilon: float
    _: KW_ONLY
    is_layer_norm: bool = False
    bias: str | None = None
    groups: int = 1  # parts of `size` that are normalized apart
    # It multiplies by `(offset + weight) * factor`.
    offset: float = 0.0
    factor: float = 1.0


@dataclass(frozen=True)
class Rope:
    """Rotates entry i of a head with entry i + len(frequencies). Later entries stay."""

    frequencies: tuple[float, ...] = ()  # radians for each position
    scale: float = 1.0
    context_length: int = 0  # that a scaling reaches
    # Queries grow by `boost` times the logarithm of how many periods have begun.
    boost: float = 0.0
    boost_period: int = 1
    axes: tuple[int, ...] = ()  # M-RoPE: whether each frequency follows an image's time, its rows or its columns


@dataclass(frozen=True)
class RelativeBias:
    """T5 adds to each score a learned number for the key's offset. Offsets share buckets, which widen with distance."""

    table: str  # the tensor, `[buckets, heads]`
    buckets: int
    reach: int  # from here on, all share the last

    def __post_init__(self) -> None:
        _require(4 <= self.buckets < 2 * self.reach < 2**16, "these buckets of relative positions")


@dataclass(frozen=True, eq=False)
class Attention:
    qkv: Linear  # all queries, all output gates if there are any, all keys, all values
    out: Linear
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    _: KW_ONLY
    rope: Rope = Rope()
    window: int | None = None
    is_causal: bool = True  # else the window reaches as far ahead as back
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    clip: float | None = None  # of queries, keys and values, after those norms
    cap: float | None = None  # of scores
    sinks: str | None = None
    slopes: Floats | None = None  # ALiBi's
    relative_bias: RelativeBias | None = None
    has_output_gate: bool = False
    kv_source: "Attention | None" = None  # an earlier layer, whose keys and values this one reads

    def __post_init__(self) -> None:
        _require(self.heads % self.kv_heads == 0, "query heads that do not divide evenly among the KV heads")
        _require(2 * len(self.rope.frequencies) <= self.head_size, "RoPE that is wider than a head")
        _require(self.window is None or (isinstance(self.window, int) and self.window > 0), "this sliding_window")
        source = self.kv_source or self
        _require((source.kv_heads, source.head_size) == (self.kv_heads, self.head_size), "shared keys of another size")


@dataclass(frozen=True, eq=False)
class CrossAttention:
    """Attention over the encoder's output. That takes a sequence's first positions, in the pages of `beside`."""

    queries: Linear
    kv: Linear  # all keys, all values
    out: Linear
    beside: Attention  # the layer's self-attention, whose heads and scale it has


@dataclass(frozen=True, eq=False)
class LatentAttention:
    """All heads attend over one latent and one rotated key. A head's own keys and values are never formed."""

    query_latent: tuple[Linear, Norm] | None
    queries: Linear  # for each head, its plain entries and then the rotated ones
    latent: Linear  # then the rotated key
    latent_norm: Norm
    expansion: str  # the module that holds, for each head, the weights of `keys` and then of `values`
    keys: Linear  # a stack: from a head's plain query to the latent's space
    values: Linear  # a stack: from the latent's space to a head's output
    out: Linear
    scale: float
    rope: Rope


@dataclass(frozen=True)
class Convolution:
    """Causal, and of each channel alone."""

    module: str
    channels: int
    taps: int
    has_bias: bool

    def __post_init__(self) -> None:
        _require(self.taps > 1, "a convolution of one tap")


@dataclass(frozen=True)
class ShortConvolution:
    into: Linear  # the gate before, the gate after, and the channels
    convolution: Convolution
    out: Linear


@dataclass(frozen=True)
class Recurrence:
    """A gated delta net, or Mamba-2."""

    is_delta_rule: bool
    module: str  # which has `A_log`, `dt_bias`, and for Mamba-2 `D`
    # A delta net's gives q, k, v, the gate, strengths and steps. Mamba-2's gives the gate, v, k, q and steps.
    into: Linear
    convolution: Convolution  # of q, k and v
    norm: Norm  # before the gate in a delta net, and after it in Mamba-2
    out: Linear
    key_heads: int
    key_size: int
    value_heads: int
    value_size: int
    step_limits: tuple[float, float] = (0.0, float("inf"))

    def __post_init__(self) -> None:
        _require(self.value_heads % self.key_heads == 0, "recurrent heads that do not divide evenly into groups")
        _require(self.key_size % 2 == 0, "a recurrent state of odd size")


@dataclass(frozen=True)
class Mlp:
    up: Linear
    activation: Activation
    down: Linear
    _: KW_ONLY
    output_gate: Linear | None = None  # one logit, whose sigmoid scales the output
    per_layer_input: int | None = None  # which of the decoder's multiplies the activations


@dataclass(frozen=True)
class Router:
    """Scores the experts by a softmax or by sigmoids, and takes the best."""

    linear: Linear
    choices: int
    _: KW_ONLY
    norm: Norm | None = None
    is_sigmoid: bool = False
    biases: str | None = None  # they sway the choice, but not the weights
    groups: int = 1
    kept_groups: int = 1
    normalizes: bool = True  # divides the weights by their sum plus `epsilon`
    epsilon: float = 0.0
    factor: float = 1.0
    expert_factors: str | None = None

    def __post_init__(self) -> None:
        size, rest = divmod(self.linear.outputs, self.groups)
        _require(not rest and self.kept_groups <= self.groups, "these groups of experts")
        _require(self.choices <= size * self.kept_groups, "more chosen experts than there are")


@dataclass(frozen=True)
class Experts:
    router: Router
    mlp: Mlp  # of stacks
    _: KW_ONLY
    norm: Norm | None = None  # that the router does not see
    latent: tuple[Linear, Linear] | None = None  # into the experts' own width, and out of it


@dataclass(frozen=True)
class Branch:
    """`scale * after(sum(part(before(x))))`. As one of the decoder's layers, it is added to the hidden state."""

    before: Norm | None
    parts: "tuple[Part, ...]"
    after: Norm | None = None
    scale: float = 1.0


Part: TypeAlias = Attention | CrossAttention | LatentAttention | ShortConvolution | Recurrence | Mlp | Experts | Branch


@dataclass(frozen=True)
class Rescale:
    """Multiplies the hidden state by a number, or by a tensor of one."""

    factor: float | str


@dataclass(frozen=True)
class DeepStack:
    """Qwen3-VL adds more of the vision tower's features to an image's rows, after each of its first layers."""

    index: int


Layer: TypeAlias = Branch | Norm | Rescale | DeepStack


@dataclass(frozen=True)
class PerLayerInputs:
    """Gemma 4 gives each layer an embedding of its own, mixed with a projection of the common one."""

    table: Linear
    projection: Linear
    norm: Norm


@dataclass(frozen=True)
class Fusion:
    """How a head for multi-token prediction (MTP) joins a token's embedding with the model's state before it."""

    embedding_norm: Norm
    state_norm: Norm
    projection: Linear  # of both, in that order


@dataclass(frozen=True)
class Decoder:
    embedding: Linear  # a token is an output
    layers: tuple[Layer, ...]  # in order, with the final norm last
    head: Linear
    ties_embeddings: bool
    context_length: int
    _: KW_ONLY
    embedding_scale: float = 1.0
    positions: Linear | None = None  # learned ones
    per_layer_inputs: PerLayerInputs | None = None
    fusion: Fusion | None = None
    logit_scale: float = 1.0
    logit_cap: float | None = None
    whole_image_tokens: int = 0  # of an image, if they all see one another
    encoder: "Decoder | None" = None  # of an encoder-decoder model. Its head is not used.
    convolutions: tuple[Linear, ...] = ()  # over three frames, with a GELU. They give a speech encoder its embeddings.


def find_all(kind: type[Kind], within: object) -> Iterator[Kind]:
    """Every piece of a description that is of a kind, in order. One that is shared comes more than once."""
    if isinstance(within, kind):
        yield within
    elif isinstance(within, tuple):
        for each in within:
            yield from find_all(kind, each)
    elif dataclasses.is_dataclass(within) and not isinstance(within, Linear | Rope):
        yield from find_all(kind, tuple(vars(within).values()))


def _require(holds: bool, otherwise: str) -> None:
    """Kernels check no bounds."""
    if not holds:
        raise Unsupported(f"the kernels do not cover {otherwise}")
