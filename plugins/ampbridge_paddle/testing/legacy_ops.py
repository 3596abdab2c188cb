"""Operators that the test models need, and that Paddle's own functions no longer build in the legacy IR."""

import functools
from typing import Any

import paddle
import paddle.nn.functional as F
from paddle import nn

from ampbridge.backend import Tensor


def _append(kind: str, x: Tensor, **attrs: Any) -> Tensor:
    block = paddle.static.default_main_program().current_block()
    result = block.create_var(name=paddle.utils.unique_name.generate(kind), dtype=x.dtype)
    block.append_op(type=kind, inputs={"X": x}, outputs={"Out": result}, attrs=attrs)
    return result


tanh = functools.partial(_append, "tanh")
gelu = functools.partial(_append, "gelu", approximate=False)
reduce_sum = functools.partial(_append, "reduce_sum", dim=[], reduce_all=True)


def self_attention(attention: nn.MultiHeadAttention, x: Tensor, mask: Tensor | None = None) -> Tensor:
    """Run the built-in attention layer, with `@` in place of its calls of `paddle.matmul`."""

    def heads(projected: Tensor, order: list[int]) -> Tensor:
        split = paddle.reshape(projected, [0, 0, attention.num_heads, attention.head_dim])
        return paddle.transpose(split, order)

    queries = heads(attention.q_proj(x), [0, 2, 1, 3]) * attention.head_dim**-0.5
    scores = queries @ heads(attention.k_proj(x), [0, 2, 3, 1])
    weights = F.softmax(scores if mask is None else scores + mask)
    weights = F.dropout(weights, attention.dropout, training=attention.training)
    mixed = paddle.transpose(weights @ heads(attention.v_proj(x), [0, 2, 1, 3]), [0, 2, 1, 3])
    return attention.out_proj(paddle.reshape(mixed, [0, 0, attention.embed_dim]))


class EncoderLayer(nn.TransformerEncoderLayer):
    """The built-in encoder layer without dropout, and with `self_attention`."""

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        x = self.norm1(x + self_attention(self.self_attn, x, mask))
        return self.norm2(x + self.linear2(gelu(self.linear1(x))))
