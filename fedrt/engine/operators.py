"""PyTorch's operators for a stack: weights have a leading client axis, and batches are joined."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fedrt.engine.context import Context


def linear(context: Context, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rows = input.reshape(context.clients, -1, input.shape[-1])
    return linear_by_client(rows, weight, bias).view(*input.shape[:-1], -1)


def linear_by_client(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    output: Tensor = (_affine if rows.is_cpu else _Affine.apply)(rows, weight, bias)
    return output


def _affine(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.bmm(rows, weight.mT) if bias is None else bias[:, None].baddbmm(rows, weight.mT)


class _Affine(torch.autograd.Function):
    """Autograd's own gradient of the weight is transposed, and would cost a GPU one more copy."""

    @staticmethod
    def forward(node: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        node.save_for_backward(rows, weight)
        return _affine(rows, weight, bias)

    @staticmethod
    def backward(node: Any, by_output: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = node.saved_tensors
        of_rows, of_weight, of_bias = node.needs_input_grad
        return (
            by_output.bmm(weight.to(by_output.dtype)) if of_rows else None,
            by_output.mT.bmm(rows.to(by_output.dtype)) if of_weight else None,
            by_output.sum(1) if of_bias else None,
        )


def conv2d(
    context: Context,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    images = part(context, input)
    return join(conv2d_by_client(images, weight, bias, stride, padding, dilation, groups))


def conv2d_by_client(
    images: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    pool: int = 1,
) -> Tensor:
    """One convolution with a group for each client. Its result lies as the next one wants it."""
    clients, filters = len(images), weight.contiguous().flatten(0, 1)
    bias, grouped = None if bias is None else bias.contiguous().flatten(), _to_channels(images)
    output = functional.conv2d(grouped, filters, bias, stride, padding, dilation, groups * clients)
    return _from_channels(functional.max_pool2d(output, pool) if pool > 1 else output, clients)


def embedding(
    context: Context,
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """One lookup in all the clients' tables, laid end to end."""
    if max_norm is not None or scale_grad_by_freq:
        raise NotImplementedError("embeddings with max_norm or scale_grad_by_freq")
    starts = torch.arange(context.clients, device=input.device)[:, None] * weight.shape[1]
    rows = (input.reshape(context.clients, -1) + starts).view(input.shape)
    output = functional.embedding(rows, weight.flatten(0, 1))
    if padding_idx is None:
        return output
    return torch.where((input == padding_idx % weight.shape[1])[..., None], output.detach(), output)


def batch_norm(
    context: Context,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Each client's statistics come from its own real rows.

    One value a channel has no variance, and PyTorch refuses it. Here it is normalised with the
    running statistics, which it leaves as they are.
    """
    shape = (context.clients, input.shape[1])
    mean, variance, weight, bias = (
        None if tensor is None else tensor.expand(shape)
        for tensor in (running_mean, running_var, weight, bias)
    )
    if training and (context.real is not None or input.numel() == shape[0] * shape[1]):
        output = _normalise_real_rows(context, input, mean, variance, momentum, eps)
        output = output if weight is None else output * weight[:, None, :, None]
        output = output if bias is None else output + bias[:, None, :, None]
        return output.view(input.shape).to(input.dtype)
    flat = [None if t is None else t.flatten().clone() for t in (mean, variance, weight, bias)]
    grouped = _to_channels(part(context, input))
    output = functional.batch_norm(grouped, *flat, training, momentum, eps)  # type: ignore[arg-type,call-arg]
    for running, updated in zip((mean, variance), flat, strict=False):
        if training and running is not None and updated is not None:
            running.copy_(updated.view(shape))
    return join(_from_channels(output, context.clients))


def _normalise_real_rows(
    context: Context,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
) -> Tensor:
    """Returns [clients, rows, channels, positions]."""
    values = input.reshape(context.clients, -1, input.shape[1], input[0, 0].numel())
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    real = torch.ones_like(values[:, :, :1, :1])
    if context.real is not None:
        rows_per_example = values.shape[1] // context.width
        real = real * context.real.repeat_interleave(rows_per_example, 1)[:, :, None, None]
    # A slot without a client has no real row.
    count = (real.sum((1, 3)) * values.shape[3]).clamp(min=1)
    mean = (values * real).sum((1, 3)) / count
    variance = ((values - mean[:, None, :, None]).square() * real).sum((1, 3)) / count
    if running_mean is not None and running_var is not None:
        lone = count == 1
        with torch.no_grad():
            rate = (~lone).to(values.dtype) * momentum
            running_mean.lerp_(mean, rate)
            running_var.lerp_(variance * count / (count - 1).clamp(min=1), rate)
        mean = torch.where(lone, running_mean, mean)
        variance = torch.where(lone, running_var, variance)
    return (values - mean[:, None, :, None]) * (variance + eps).rsqrt()[:, None, :, None]


def part(context: Context, batch: Tensor) -> Tensor:
    """A view with the axes [clients, rows, ...]."""
    return torch.unflatten(batch, 0, (context.clients, -1))


def join(by_client: Tensor) -> Tensor:
    if _channels_last(by_client):
        return by_client.permute(0, 1, 3, 4, 2).contiguous().flatten(0, 1).permute(0, 3, 1, 2)
    return by_client.flatten(0, 1).contiguous()


def _to_channels(by_client: Tensor) -> Tensor:
    if _channels_last(by_client):
        return by_client.permute(1, 3, 4, 0, 2).contiguous().flatten(3).permute(0, 3, 1, 2)
    return by_client.transpose(0, 1).flatten(1, 2)


def _from_channels(batch: Tensor, clients: int) -> Tensor:
    return torch.unflatten(batch, 1, (clients, -1)).transpose(0, 1)


def _channels_last(by_client: Tensor) -> bool:
    """A CPU convolves and pools such images several times faster."""
    return by_client.dim() == 5 and by_client.is_cpu and by_client.dtype != torch.float64


LAYERS: dict[Any, Callable[..., Tensor]] = {
    functional.linear: linear,
    functional.conv2d: conv2d,
    functional.embedding: embedding,
}
