"""What `kernel_hub` serves as each kernel: the layers that transformers asks for, written in torch.

The norm saves for backward what Liger's does: its input, its weight and one fp32 number a row.
"""

import types

import torch
from torch import nn


class FusedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, epsilon):
        x = x.contiguous()
        scales = (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
        ctx.save_for_backward(x, weight, scales)
        return ((x.float() * scales).to(x.dtype) * weight).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        x, weight, scales = ctx.saved_tensors
        normed, weighted = x.float() * scales, grad.float() * weight
        of_x = scales * (weighted - normed * (weighted * normed).mean(-1, keepdim=True))
        of_weight = (grad * normed).flatten(0, -2).sum(0)
        return of_x.to(x.dtype), of_weight.to(weight.dtype), None


class LigerRMSNorm(nn.Module):
    can_torch_compile = True

    def forward(self, hidden_states):
        return FusedNorm.apply(hidden_states, self.weight, self.variance_epsilon)


class Silu(nn.Module):
    can_torch_compile = True

    def forward(self, input):
        return nn.functional.silu(input)


class Rotary(nn.Module):
    can_torch_compile = True

    def forward(self, q, k, cos, sin, unsqueeze_dim=1):
        cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)

        def rotated(x):
            first, second = x.chunk(2, -1)
            return x * cos + torch.cat((-second, first), -1) * sin

        return rotated(q), rotated(k)


layers = types.SimpleNamespace(LigerRMSNorm=LigerRMSNorm, Silu=Silu, apply_rotary_transformers=Rotary)
