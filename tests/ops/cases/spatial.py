"""Images and volumes: convolution, pooling, resizing, padding, grid sampling and their norms."""

import torch
import torch.nn.functional as F

from support import INF, NAN

aten = torch.ops.aten
IMAGES = (2, 4, 6, 5)
VOLUMES = (1, 2, 4, 5, 4)
TIES = torch.tensor([[1, 1, NAN, 0], [1, 0, 2, NAN], [-INF, -INF, 3, 3], [-INF, -INF, 3, 3]])[None]
SAMPLES = torch.linspace(0.05, 0.95, 24)
# Multiples of 1/4 are exact in every dtype, and some fall on edges and between two elements.
POINTS = (torch.arange(48.0) * 7 % 19 - 9) / 4


def with_gradients(function):
    """A FORWARD case that covers the backward ops too, at a twentieth of the cost."""

    def call(*inputs):
        leaves = [x.detach().requires_grad_() for x in inputs]
        outputs = function(*leaves)
        results = [y.detach() for y in outputs]
        for y in outputs:
            if y.requires_grad:
                uneven = torch.arange(float(y.numel())).cos().view(y.shape).to(y)
                found = torch.autograd.grad(y, leaves, uneven, retain_graph=True, allow_unused=True)
                results += [grad for grad in found if grad is not None]
        return results

    return call


def other_convolutions(x, weight, single):
    return [
        F.conv2d(x, weight, None, (2, 1), (0, 3), (1, 2), groups=2),
        F.conv2d(x, single, None, (1, 2), 1, (2, 1), groups=4),
        F.conv_transpose2d(x, weight, None, (2, 3), (1, 0), (1, 2), groups=2),
        F.conv_transpose2d(x, single, None, 1, 2, (1, 0), groups=4, dilation=2),
        F.conv1d(x[0], weight.view(2, 6, 4), padding=1),
        F.conv3d(x[None], weight.view(2, 2, 2, 3, 2), stride=2),
        F.conv_transpose3d(x[None], weight.view(2, 2, 2, 3, 2), None, 2, 1, 1, 2, (3, 1, 1)),
        F.conv2d(x[:0], weight, groups=2),
        torch.conv_tbc(x[0], weight.view(-1)[:30].view(3, 5, 2), single[0, 0, 0], 2),
    ]


def max_pools(x, volumes):
    samples = SAMPLES.to(x)
    pooled, indices = F.max_pool3d(volumes, 2, return_indices=True)
    return [
        *F.max_pool2d(x, (3, 2), (2, 1), 1, (1, 2), ceil_mode=True, return_indices=True),
        F.max_pool1d(x[0], 2),
        F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2, output_size=IMAGES),
        F.max_unpool3d(pooled, indices, 2, output_size=VOLUMES),
        *F.adaptive_max_pool2d(x, (4, 7), return_indices=True),
        *F.adaptive_max_pool3d(volumes, (3, 2, 1), return_indices=True),
        *aten.fractional_max_pool2d(x, (2, 2), (4, 3), samples[:16].view(2, 4, 2)),
        *aten.fractional_max_pool3d(volumes, (1, 2, 2), (3, 3, 1), samples[::4].view(1, 2, 3)),
    ]


def max_pool_ties(x):
    return [
        *F.max_pool2d(x, 2, 2, return_indices=True),
        *F.max_pool2d(x, 3, 1, 1, return_indices=True),
        *F.adaptive_max_pool2d(x, 3, return_indices=True),
    ]


def average_pools(x, volumes):
    return [
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.avg_pool2d(x, (3, 2), (2, 3), 1, ceil_mode=True, count_include_pad=False),
        F.avg_pool3d(volumes, 2, divisor_override=3),
        F.adaptive_avg_pool2d(x, (3, 7)),
        F.adaptive_avg_pool3d(volumes, (3, 1, 8)),
    ]


def nearest(x):
    return [
        F.interpolate(x.view(shape), mode=mode, **size)
        for mode in ("nearest", "nearest-exact")
        for shape, size in [
            ((2, 1, 30), {"scale_factor": 0.7}),
            ((1, 2, 6, 5), {"size": (12, 7)}),
            ((1, 1, 2, 6, 5), {"scale_factor": (3, 1, 1.7)}),
        ]
    ]


ANTIALIASED = ["bilinear", "bicubic"] + ["lanczos"] * hasattr(
    torch.ops.aten, "_upsample_lanczos2d_aa"
)


def smooth(x):
    return [
        F.interpolate(x[0], scale_factor=1.7, mode="linear"),
        F.interpolate(x, (4, 9), mode="bilinear", align_corners=True),
        F.interpolate(x[None], (3, 6, 2), mode="trilinear"),
        F.interpolate(x, (11, 3), mode="bicubic"),
        *(F.interpolate(x, (2, 8), mode=mode, antialias=True) for mode in ANTIALIASED),
    ]


def pads(x):
    return [
        F.pad(x.view(shape), padding, mode)
        for mode in ("reflect", "replicate")
        for shape, padding in [
            ((12, 5), (4, -2)),
            ((2, 6, 5), (1, 2, -1, 3)),
            ((1, 2, 6, 5), (0, 1, 2, 0, 1, 1)),
        ]
    ]


def patches(x):
    return [
        F.unfold(x, (2, 3), (2, 1), (1, 0), (1, 2)),
        F.fold(x.view(2, 4, 30), (5, 9), 2, padding=1, stride=(1, 2))[:, :, :3],
        x.unfold(2, 3, 2) * 2,
        F.pixel_shuffle(x, 2),
        F.pixel_unshuffle(x[..., :4], 2),
        F.channel_shuffle(x, 2),
    ]


def grid_samples(x, points, theta):
    flat, solid = points.view(2, 3, 4, 2), points.view(1, 2, 4, 2, 3)
    return [
        F.grid_sample(x, flat, "bilinear", "zeros", False),
        F.grid_sample(x, flat, "bilinear", "reflection", True),
        F.grid_sample(x, flat, "nearest", "border", False),
        F.grid_sample(x, flat, "bicubic", "reflection", False),
        F.grid_sample(x[None], solid, "bilinear", "border", True),
        F.affine_grid(theta[:, :2, :3], (2, 1, 1, 4), align_corners=False),
        F.affine_grid(theta, (2, 1, 3, 4, 2), align_corners=True),
    ]


def other_batch_norms(x, weight, bias):
    mean, variance = torch.full_like(weight, 0.2), torch.full_like(weight, 1.5)
    common = (x, weight, bias, mean, variance)
    return [
        aten._native_batch_norm_legit(x, weight, bias, True, 0.3, 0.01)[0],
        aten._native_batch_norm_legit(
            *(*common[:3], mean.clone(), variance.clone()), True, 0.3, 0.01
        )[0],
        aten._native_batch_norm_legit_no_training(*common, 0.3, 0.01)[0],
        *aten._native_batch_norm_legit_functional(*common, True, 0.3, 0.01),
        *aten._batch_norm_with_update_functional(*common, 0.3, 0.01),
    ]


DIFFERENTIABLE = {
    "convolution": (lambda x, w, b: F.conv2d(x, w, b, 2, 1), IMAGES, (3, 4, 3, 2), (3,)),
    "pooling": (lambda x: [F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 2)], IMAGES),
    "upsample": (lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), (1, 2, 3, 4)),
    "group_norm": (lambda x, w, b: F.group_norm(x, 2, w, b), (2, 4, 5), (4,), (4,)),
    "rms_norm": (
        lambda x, w: [F.rms_norm(x, (3, 4), w), F.rms_norm(x, (4,), eps=0.1)],
        (2, 3, 4),
        (3, 4),
    ),
}

FORWARD = {
    "other_convolutions": (with_gradients(other_convolutions), IMAGES, (4, 2, 3, 2), (4, 1, 3, 2)),
    "max_pools": (with_gradients(max_pools), IMAGES, VOLUMES),
    "max_pool_ties": (with_gradients(max_pool_ties), TIES),
    "average_pools": (with_gradients(average_pools), IMAGES, VOLUMES),
    "integer_pools": (
        lambda x: [F.max_pool2d(x, 2, 2, 1), F.avg_pool2d(x, 2)],
        (torch.arange(16) * 5 % 11 - 9).view(1, 4, 4),
    ),
    "upsample_nearest": (with_gradients(nearest), (60,)),
    "upsample_smooth": (with_gradients(smooth), (1, 2, 6, 5)),
    "edge_pads": (with_gradients(pads), (60,)),
    "patches": (with_gradients(patches), IMAGES),
    "grid_samples": (with_gradients(grid_samples), (2, 2, 4, 5), POINTS, (2, 3, 4)),
    "other_batch_norms": (with_gradients(other_batch_norms), (4, 3, 5), (3,), (3,)),
    "weight_norm": (
        with_gradients(
            lambda v, g: [
                torch._weight_norm(v, g.view(3, 1, 1), 0),
                torch._weight_norm(v, g.view(1, 1, 3), 2),
            ]
        ),
        (3, 2, 3),
        (3,),
    ),
}
