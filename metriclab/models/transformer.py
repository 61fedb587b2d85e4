"""timm's plain vision transformers in two halves, with no work that the result does not need.

The lower half turns images into the tokens (N × T × C) that enter block `cut`; the upper half does the rest.
"""

from copy import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention


def is_plain(body: nn.Module) -> bool:
    """Whether `body` is a transformer whose steps are known to be those below."""
    from timm.models.vision_transformer import Attention, Block, PatchEmbed, VisionTransformer

    return (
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


def lower_half(body: Any, images: Tensor, cut: int) -> Tensor:
    if images.shape[2:] == body.patch_embed.img_size:
        patches = body.patch_embed(images)
    else:  # timm fits the position embeddings to this grid, if asked; other threads may be using `body`
        body = copy(body)
        body.dynamic_img_size = True
        patches = body.patch_embed.norm(body.patch_embed.proj(images).permute(0, 2, 3, 1))
    return body.blocks[:cut](body.norm_pre(body.patch_drop(body._pos_embed(patches))))


def upper_half(body: Any, tokens: Tensor, cut: int, local: bool, drop: float) -> Tensor:
    """The patch tokens if `local`, or else the network's own pooled features."""
    *blocks, last = body.blocks[cut:]
    if drop and last.training:
        tokens = _drop_patches(tokens, body.num_prefix_tokens, drop)
    for block in blocks:
        tokens = block(tokens)
    if local:
        return body.norm(last(tokens))[:, body.num_prefix_tokens :]
    only_class_token = body.global_pool == "token" and body.attn_pool is None
    return body.forward_head(body.norm(_class_token(last, tokens) if only_class_token else last(tokens)))


def _drop_patches(tokens: Tensor, prefix: int, share: float) -> Tensor:
    """The first `prefix` tokens of each image and, at random, all but `share` of the rest."""
    draws = torch.rand(tokens.shape[:2], device=tokens.device)
    draws[:, :prefix] = -1
    count = prefix + max(1, round((tokens.shape[1] - prefix) * (1 - share)))
    kept = draws.argsort(1)[:, :count].sort(1).values
    return tokens[torch.arange(len(tokens), device=tokens.device)[:, None], kept]


def _class_token(block: Any, tokens: Tensor) -> Tensor:
    """What `block` makes of the first token, N × 1 × C, at almost no cost for the others.

    With one query q, the score q·(K x) is (Kᵀq)·x, and the mean of V x is V times the mean of x. So no token
    needs its key or value. The key's bias adds the same to every score, and drops out.
    """
    attention, normed = block.attn, block.norm1(tokens)
    _, keys, values = attention.qkv.weight.unflatten(0, (3, attention.num_heads, -1))
    query = attention.qkv(normed[:, 0]).unflatten(1, (3, attention.num_heads, -1))[:, 0]
    probes, seen = torch.einsum("nhd,hdc->nhc", query, keys)[:, None], normed[:, None]
    means = scaled_dot_product_attention(probes, seen, seen, scale=attention.scale)[:, 0]
    mixed = torch.einsum("nhc,hdc->nhd", means, values).flatten(1)[:, None]
    if attention.qkv.bias is not None:
        mixed = mixed + attention.qkv.bias.chunk(3)[2]
    first = tokens[:, :1] + block.ls1(attention.proj(mixed))
    return first + block.ls2(block.mlp(block.norm2(first)))
