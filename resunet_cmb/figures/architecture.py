"""Figure 1, traced from the Keras graph of the paper's network."""

from typing import TYPE_CHECKING, Any

import numpy as np

from resunet_cmb.common.flat_skies import FIELDS
from resunet_cmb.common.graphs import depths, draw_graph, trace
from resunet_cmb.common.plotting import GREEN, GREY, ORANGE, SKY, Numbers, literal
from resunet_cmb.evaluation.scored_skies import SYMBOLS
from resunet_cmb.figures.studies import Studies

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_KINDS = {
    "block": (SKY, "block: (dropout,) convolution, SELU, batch norm"),
    "shortcut": (ORANGE, "1 × 1 convolution"),
    "Add": ("white", "sum"),
    "Concatenate": (GREEN, "concatenation"),
    "end": ("0.85", "input or output"),
}
_BRANCH_SPACING = 0.75


def compute(studies: Studies) -> Numbers:
    from resunet_cmb.estimators.paper import build_resunet

    given = {study.trained.record.preset: study.trained for study in studies.four}
    paper = given["paper"].model.get_layer("resunet") if "paper" in given else build_resunet()
    weights = sum(int(np.prod(v.shape)) for v in paper.trainable_variables)
    title = f"The paper's network: {weights:,} trainable weights. Numbers are channels"
    return {f"paper_{k}": v for k, v in _graph(paper, "Q, U").items()} | {
        "titles": np.array([title])
    }


def _graph(model: Any, source: str) -> dict[str, np.ndarray]:
    """Boxes for the convolutions and joins. Other layers only pass their input on."""
    graph = trace(model, lambda layer: layer.name if _box(layer, source) else None, passing=True)
    kinds, labels = zip(
        *(_box(layer, source) or () for (layer,) in graph.boxes.values()), strict=True
    )
    halvings = _halvings(model)
    levels = [halvings[name] for name in graph.boxes]
    arrays = {"kinds": kinds, "labels": labels, "levels": levels, "edges": graph.edges}
    return {name: np.array(values) for name, values in arrays.items()}


def _box(layer: Any, source: str) -> tuple[str, str] | None:
    """A layer's kind and label, if it is drawn."""
    kind = type(layer).__name__
    if kind.startswith("Conv2D"):
        return "block" if layer.kernel_size[0] > 1 else "shortcut", str(layer.filters)
    if kind == "InputLayer" or layer.name in FIELDS:
        return "end", SYMBOLS.get(layer.name, source)
    return {"Add": (kind, "+"), "Concatenate": (kind, "c")}.get(kind)


def _halvings(model: Any) -> dict[str, int]:
    """How often the resolution has been halved at each layer's output."""
    graph = trace(model, lambda layer: layer.name, passing=False)
    layers, levels = [layer for (layer,) in graph.boxes.values()], [0] * len(graph.boxes)
    for start, end in graph.edges:
        doubles = type(layers[end]).__name__ == "UpSampling2D"
        halves = getattr(layers[end], "strides", (1,))[0] == 2
        levels[end] = levels[start] + (-1 if doubles else halves)
    return dict(zip(graph.boxes, levels, strict=True))


def draw(figure: "Figure", numbers: Numbers) -> None:
    from matplotlib.patches import Patch

    axes = figure.subplots()
    _draw_graph(axes, *(numbers[f"paper_{k}"] for k in ("kinds", "labels", "levels", "edges")))
    axes.set_title(literal(numbers["titles"][0]), loc="left")
    keys = [Patch(facecolor=colour, edgecolor=GREY, label=text) for colour, text in _KINDS.values()]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys))


def _draw_graph(
    axes: "Axes", kinds: np.ndarray, labels: np.ndarray, levels: np.ndarray, edges: np.ndarray
) -> None:
    x = depths(edges, len(kinds))
    y = -1.5 * levels
    # A 1 × 1 convolution beside the main path stands just before the sum that it feeds.
    for box in np.flatnonzero(kinds == "shortcut"):
        end = edges[edges[:, 0] == box, 1][0]
        if x[end] - x[box] > 1:
            x[box], y[box] = x[end] - 1, y[end] - 0.6
    for box in np.flatnonzero(kinds != "shortcut"):
        abreast = np.flatnonzero((x == x[box]) & (levels == levels[box]) & (kinds != "shortcut"))
        y[box] += _BRANCH_SPACING * ((len(abreast) - 1) / 2 - np.sum(abreast < box))
    colours = [_KINDS[kind][0] for kind in kinds]
    sides = np.where(kinds[edges[:, 1]] == "shortcut", -0.4, 1)
    draw_graph(axes, x, y, list(labels), colours, edges, sides=sides, fontsize=8)
    steps = np.arange(levels.max() + 1)
    axes.set_yticks(-1.5 * steps, [f"1/{2**n}" if n else "full" for n in steps])
    axes.set_ylabel("resolution")
