"""Diagrams of networks: boxes traced from a Keras graph, and arrows between them."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from resunet_cmb.common.plotting import BLACK, BLUE, GREY

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BEND, _MOST_BEND = 1.4, 0.6  # of an arrow that passes boxes: in boxes, and over its length


class Graph(NamedTuple):
    boxes: dict[str, list[Any]]  # the layers of each, in the model's order
    edges: np.ndarray  # [edge, (from, to)], as numbers of boxes


def trace(model: Any, box_of: Callable[[Any], str | None], *, passing: bool) -> Graph:
    """Merge the layers into the boxes that `box_of` names.

    A layer with no box hands its input on if `passing`, and otherwise cuts the graph there.
    """
    from keras import tree

    boxes: dict[str, list[Any]] = {}
    reached: dict[str, str | None] = {}
    links: list[tuple[str, str]] = []
    for layer in model.layers:
        inputs = [reached[x._keras_history.operation.name] for x in tree.flatten(layer.input)]
        box = box_of(layer)
        reached[layer.name] = box or (inputs[0] if passing else None)
        if box:
            boxes.setdefault(box, []).append(layer)
            links += [(source, box) for source in inputs if source and source != box]
    number = {name: place for place, name in enumerate(boxes)}
    return Graph(boxes, np.array([(number[a], number[b]) for a, b in dict.fromkeys(links)]))


def depths(edges: np.ndarray, count: int) -> np.ndarray:
    """The length of the longest path to each of `count` boxes."""
    depth = np.zeros(count)
    for _ in range(count):
        np.maximum.at(depth, edges[:, 1], depth[edges[:, 0]] + 1)
    return depth


def draw_graph(
    axes: "Axes",
    x: np.ndarray,
    y: np.ndarray,
    labels: Sequence[str],
    colours: Sequence[str],
    edges: np.ndarray,
    *,
    sides: np.ndarray,
    fontsize: float,
) -> None:
    """An arrow that passes other boxes is blue, and bends up by its entry of `sides`, or down."""
    style = {"boxstyle": "round", "edgecolor": GREY}
    text: dict[str, Any] = {"ha": "center", "va": "center", "fontsize": fontsize}
    boxes = [
        axes.text(at_x, at_y, label, bbox=style | {"facecolor": colour}, **text).get_bbox_patch()
        for at_x, at_y, label, colour in zip(x, y, labels, colours, strict=True)
    ]
    for (start, end), side in zip(edges, sides, strict=True):
        reach = x[end] - x[start]
        bend = -side * min(_BEND / reach, _MOST_BEND) if reach > 1 else 0
        arrow = {
            "arrowstyle": "-|>",
            "color": BLUE if reach > 1 else BLACK,
            "linewidth": 0.7,
            "connectionstyle": f"arc3,rad={bend}",
            "patchA": boxes[start],
            "patchB": boxes[end],
        }
        axes.annotate("", (x[end], y[end]), (x[start], y[start]), arrowprops=arrow, zorder=2)
    axes.set(xlim=(x.min() - 0.7, x.max() + 0.7), ylim=(y.min() - 0.6, y.max() + 0.7))
    axes.set(xticks=[], yticks=[])
    axes.spines[:].set_visible(False)
