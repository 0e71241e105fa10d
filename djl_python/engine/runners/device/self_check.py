"""Compare the attention kernels with plain torch, on this device and for a layer's own sizes."""

import torch

from djl_python.engine.kernels.pages import BLOCK_TOKENS
from djl_python.engine.runners.device import plain_attention, triton_attention
from djl_python.engine.runners.device.plan import lay_out_for_device
from djl_python.engine.runners.device.transfers import upload_layout
from djl_python.engine.runners.transformers.attention_interface import AttentionCall
from djl_python.engine.sequence import Chunk, TokenSequence
from protocol.wire.generation import GenerationRequest

_TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}  # for values of size 1


def check_attention(like: AttentionCall, span_rows: int, places: list[range] | None = None) -> None:
    """Raises if they differ. `places` are the positions of each chunk: by default a decode and part of a prompt."""
    places = places or [range(150, 151), range(61, 70)]
    dtype, device, random = like.queries.dtype, like.queries.device, torch.Generator().manual_seed(0)
    blocks_each = max(place.stop for place in places) // BLOCK_TOKENS + 1
    tables = torch.randperm(blocks_each * len(places), generator=random).view(len(places), -1).tolist()
    chunks = []
    for place, table in zip(places, tables, strict=True):
        sequence = TokenSequence(GenerationRequest(prompt_ids=[0] * place.stop, max_new_tokens=1))
        sequence.blocks = table
        chunks.append(Chunk(sequence, place.start, place.stop, place.stop))

    def noise(count: int, example: torch.Tensor) -> torch.Tensor:
        return torch.randn(count, example.shape[1], example.shape[3], generator=random).to(device, dtype)

    rows, slots = sum(map(len, places)), (blocks_each * len(places) + 1) * BLOCK_TOKENS
    call = AttentionCall._make([*(noise(rows, each).transpose(0, 1)[None] for each in like[:3]), *like[3:]])
    call = call._replace(scale=like.queries.shape[3] ** -0.5)
    ours = [noise(slots, like.keys), noise(slots, like.values)]
    plain = [pages.clone() for pages in ours]
    on_host = lay_out_for_device(chunks, span_rows)
    layout = upload_layout(on_host, device)
    ours.append(triton_attention.attend(layout, ours[0], ours[1], call, span_rows))
    plain.append(plain_attention.attend(on_host, layout, plain[0], plain[1], call))
    torch.testing.assert_close(ours, plain, rtol=0, atol=_TOLERANCES[dtype])
