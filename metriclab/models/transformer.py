"""timm's plain vision transformers in two halves, with no work that the result does not need.

The early blocks turn images into the tokens (N × T × C) that enter block `first_late`.
"""

import math
from copy import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

# DINOv3's tokens are divided by this between the halves, so that outliers among them fit in float16.
_HEADROOM = 64


def is_plain(body: nn.Module) -> bool:
    """Whether `body` is a transformer whose steps are known to be those below."""
    from timm.models.vision_transformer import Attention, Block, PatchEmbed, VisionTransformer

    return _is_rotary(body) or (
        type(body) is VisionTransformer
        and type(body.patch_embed) is PatchEmbed
        and all(
            type(block) is Block
            and type(block.attn) is Attention
            and {name for name, part in block.attn.named_children() if list(part.parameters())}
            == {"qkv", "proj"}
            for block in body.blocks
        )
    )


def _is_rotary(body: nn.Module) -> bool:
    """Whether it is a DINOv3, whose every block is told the patches' positions, pooled as it was trained."""
    from timm.layers import RotaryEmbeddingDinoV3

    return type(getattr(body, "rope", None)) is RotaryEmbeddingDinoV3 and body.global_pool == "token"


def early_blocks(body: Any, images: Tensor, first_late: int) -> Tensor:
    if _is_rotary(body):
        tokens, rope = body._pos_embed(body.patch_embed(images))
        tokens = body.norm_pre(tokens)
        for block in body.blocks[:first_late]:
            tokens = block(tokens, rope=rope)
        return tokens / _HEADROOM
    if images.shape[2:] == body.patch_embed.img_size:
        patches = body.patch_embed(images)
    else:  # timm fits the position embeddings to this grid, if asked; other threads may be using `body`
        body = copy(body)
        body.dynamic_img_size = True
        patches = body.patch_embed.norm(body.patch_embed.proj(images).permute(0, 2, 3, 1))
    return body.blocks[:first_late](body.norm_pre(body.patch_drop(body._pos_embed(patches))))


def late_blocks(body: Any, tokens: Tensor, first_late: int, unpooled: bool, drop: float) -> Tensor:
    """The patch tokens if `unpooled`, or else the network's own pooled features."""
    *blocks, last = body.blocks[first_late:]
    prefix, rotary, positions = body.num_prefix_tokens, _is_rotary(body), {}
    if rotary:
        side = math.isqrt(tokens.shape[1] - prefix)
        tokens, positions = tokens * _HEADROOM, {"rope": body.rope.get_embed(shape=(side, side))}
    if drop and last.training:
        kept = _kept_token_indices(tokens, prefix, drop)
        tokens = tokens[torch.arange(len(tokens), device=tokens.device)[:, None], kept]
        positions = {name: each[kept[:, prefix:] - prefix][:, None] for name, each in positions.items()}
    for block in blocks:
        tokens = block(tokens, **positions)
    if not (unpooled or rotary) and body.global_pool == "token" and body.attn_pool is None:
        return body.forward_head(body.norm(_class_token(last, tokens)))
    tokens = body.norm(last(tokens, **positions))
    return tokens[:, prefix:] if unpooled else body.forward_head(tokens)


def _kept_token_indices(tokens: Tensor, prefix: int, fraction: float) -> Tensor:
    """Indices: each image's first `prefix` tokens and, at random, all but `fraction` of the rest."""
    draws = torch.rand(tokens.shape[:2], device=tokens.device)
    draws[:, :prefix] = -1
    count = prefix + max(1, round((tokens.shape[1] - prefix) * (1 - fraction)))
    return draws.argsort(1)[:, :count].sort(1).values


def _class_token(block: Any, tokens: Tensor) -> Tensor:
    """What `block` makes of the first token, N × 1 × C, at almost no cost for the others.

    With one query q, the score q·(K x) is (Kᵀq)·x, and the mean of V x is V times the mean of x. So no token
    needs its key or value. The key's bias adds the same to every score, and drops out.
    """
    attention, normed = block.attn, block.norm1(tokens)
    _, keys, values = attention.qkv.weight.unflatten(0, (3, attention.num_heads, -1))
    query = attention.qkv(normed[:, 0]).unflatten(1, (3, attention.num_heads, -1))[:, 0]
    queries, context = torch.einsum("nhd,hdc->nhc", query, keys)[:, None], normed[:, None]
    means = scaled_dot_product_attention(queries, context, context, scale=attention.scale)[:, 0]
    mixed = torch.einsum("nhc,hdc->nhd", means, values).flatten(1)[:, None]
    if attention.qkv.bias is not None:
        mixed = mixed + attention.qkv.bias.chunk(3)[2]
    first = tokens[:, :1] + block.ls1(attention.proj(mixed))
    return first + block.ls2(block.mlp(block.norm2(first)))
