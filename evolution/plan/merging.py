"""Merging of branches, with the resizing and projection that make their shapes compatible."""

import math
from typing import NamedTuple

from evolution.encoding.complex_edge import Merge
from evolution.plan.builder import Builder, Tensor
from evolution.plan.channels import ConcatenatedChannels, are_always_aligned
from evolution.plan.plan import Shape

PROJECTION = "projection"
GATE = "gate"
NORM_MOMENTUM = 0.8  # With Keras's 0.99, the moving statistics lag far behind a short training.


class Branch(NamedTuple):
    """A tensor ``x`` that enters a vertex, and the builder of the edge that produced it."""

    net: Builder
    x: Tensor
    gated: bool


def merge_branches(net: Builder, role: str, branches: list[Branch], merge: Merge) -> Tensor:
    """Add or concatenate ``branches`` at their smallest spatial shape.

    A sum has the channel count of its first branch. Gated branches determine neither, so adding
    one leaves the shapes of all later steps unchanged.
    """
    if len(branches) == 1:
        return branches[0].x
    branches = sorted(branches, key=lambda branch: branch.gated)
    extents = [branch.x.extent for branch in branches if not branch.gated] or [branches[0].x.extent]
    extent = tuple(map(min, zip(*extents, strict=False)))
    first, *rest = (
        branch._replace(x=_resize_tensor(branch.net, branch.x, extent)) for branch in branches
    )
    if merge == "add":
        return net.add(role, "Add", first.x, *(_project_branch(branch, first.x) for branch in rest))
    later_channels = tuple((branch.net.placement, branch.x.channels) for branch in rest)
    channels = ConcatenatedChannels(first.x.channels, later_channels)
    tensors = [branch.x for branch in (first, *rest)]
    shape = (*extent, sum(x.width for x in tensors))
    return net.add(role, "Concatenate", *tensors, shape=shape, channels=channels)


def add_upsampling(net: Builder, role: str, x: Tensor, factors: Shape, **arguments: str) -> Tensor:
    """Enlarge each spatial axis of ``x`` by its entry in ``factors``."""
    kind = net.get_spatial_kind("UpSampling", x)
    shape = (*(length * factor for length, factor in zip(x.extent, factors, strict=True)), x.width)
    size = factors[0] if len(factors) == 1 else factors
    return net.add(role, kind, x, shape=shape, arguments={"size": size, **arguments})


def _resize_tensor(net: Builder, x: Tensor, extent: Shape) -> Tensor:
    if x.extent == extent:
        return x
    if not extent:
        kind = net.get_spatial_kind("GlobalAveragePooling", x)
        return net.add("resize", kind, x, shape=(x.width,))
    if len(extent) != len(x.extent):
        net.reject(f"a branch of shape {x.shape} cannot merge with spatial shape {extent}")
    factors = tuple(math.ceil(new / old) for old, new in zip(x.extent, extent, strict=True))
    if max(factors) > 1:
        x = add_upsampling(net, "enlarge", x, factors)
        if x.extent == extent:
            return x
    # With these strides and window, "valid" pooling gives exactly `extent` and skips no input.
    strides = tuple(old // new for old, new in zip(x.extent, extent, strict=True))
    window = tuple(
        old - (new - 1) * stride for old, new, stride in zip(x.extent, extent, strides, strict=True)
    )
    kind = net.get_spatial_kind("AveragePooling", x)
    arguments = {"pool_size": window, "strides": strides}
    return net.add("resize", kind, x, shape=(*extent, x.width), arguments=arguments)


def _project_branch(branch: Branch, target: Tensor) -> Tensor:
    """Project ``branch`` to the channels of ``target``, and append its gate if it has one."""
    net, x, gated = branch
    if not are_always_aligned(x.channels, target.channels):
        if x.extent:
            kind = net.get_spatial_kind("Conv", x)
            arguments = {"filters": target.width, "kernel_size": 1, "use_bias": False}
        else:
            kind, arguments = "Dense", {"units": target.width, "use_bias": False}
        x = net.add(
            PROJECTION, kind, x, shape=target.shape, channels=target.channels, arguments=arguments
        )
    if gated:
        gate = {"center": False, "gamma_initializer": "zeros", "momentum": NORM_MOMENTUM}
        x = net.add(GATE, "BatchNormalization", x, arguments=gate)
    return x
