"""Generate point clouds of simple solids, the same ones at every start."""

from __future__ import annotations

import numpy as np

from steadyloop.datasets.splits import Array

SHAPES = ("sphere", "cube", "cylinder", "cone", "pyramid", "torus")
PER_SHAPE = 100
NOISE = 0.02


def make_shapes(points: int) -> tuple[Array, Array]:
    """Give clouds of upright solids, each stretched, turned about z and blurred, and their indices in `SHAPES`."""
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(len(SHAPES)), PER_SHAPE)
    clouds = np.empty((len(labels), points, 3), np.float32)
    for row, label in enumerate(labels):
        x, y, z = (surface(SHAPES[label], points, rng) * rng.uniform(0.75, 1.25, 3)).T
        turned = (x + 1j * y) * np.exp(2j * np.pi * rng.random())
        clouds[row] = np.stack([turned.real, turned.imag, z], axis=1) + rng.normal(0, NOISE, (points, 3))
    return clouds, labels


def surface(shape: str, points: int, rng: np.random.Generator) -> Array:
    """Random points on the surface of a solid that fits the cube from -1 to 1."""
    around, along, part = rng.random((3, points))
    outline = np.exp(2j * np.pi * around)
    if shape in ("cube", "pyramid"):
        outline = (1 + 1j * (8 * around % 2 - 1)) * 1j ** np.floor(4 * around)

    # A solid is its outline, scaled by a radius at each height. Square roots and shares follow the area.
    if shape == "sphere":
        height = 2 * along - 1
        radius = np.sqrt(1 - height**2)
    elif shape == "torus":
        height, radius = 0.3 * np.sin(2 * np.pi * along), 0.7 + 0.3 * np.cos(2 * np.pi * along)
    elif shape in ("cube", "cylinder"):
        on_wall = part < 2 / 3
        height, radius = np.where(on_wall, 2 * along - 1, np.sign(part - 5 / 6)), np.where(on_wall, 1, np.sqrt(along))
    else:
        radius = np.sqrt(along)
        height = np.where(part < 1 / (1 + np.sqrt(5)), -1, 1 - 2 * radius)
    return np.stack([radius * outline.real, radius * outline.imag, height], axis=1)
