"""Figure 1, traced from the Keras graphs of the paper's network and of the guided head."""

from typing import TYPE_CHECKING, Any

import numpy as np

from resunet_cmb.common.figure_files import BLUE, GREEN, GREY, ORANGE, SKY, Numbers, literal
from resunet_cmb.common.flat_simulation import FIELDS
from resunet_cmb.evaluation.scored_skies import SYMBOLS
from resunet_cmb.figures.studies import Studies
from resunet_cmb.models import open_model, shipped_model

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
    import keras

    from resunet_cmb.networks.paper import build_resunet

    given = {study.trained.record.preset: study.trained for study in studies.four}
    paper = given["paper"].model.get_layer("resunet") if "paper" in given else build_resunet()
    guided = (given.get("guided") or open_model(shipped_model(1.0))).model.network

    def weights(model: keras.Model) -> str:
        return f"{sum(int(np.prod(v.shape)) for v in model.trainable_variables):,}"

    titles = [
        f"The paper's network: {weights(paper)} trainable weights. Numbers are channels",
        f"Our guided network: {guided.stages.count} stages of the iterated estimator "
        f"({weights(guided.stages)} weights), then this head ({weights(guided.head)} weights)",
    ]
    graphs = {"paper": _graph(paper, "Q, U"), "head": _graph(guided.head, "stages")}
    arrays = {f"{name}_{k}": v for name, graph in graphs.items() for k, v in graph.items()}
    return {**arrays, "titles": np.array(titles)}


def _graph(model: Any, source: str) -> dict[str, np.ndarray]:
    """Boxes for the convolutions and joins. Other layers only pass their input on."""
    from keras import tree

    boxes: list[tuple[str, str, int]] = []  # kind, label, halvings of the resolution
    edges: list[tuple[int, int]] = []
    reached: dict[str, tuple[int, int]] = {}
    for layer in model.layers:
        kind = type(layer).__name__
        inputs = [reached[x._keras_history.operation.name] for x in tree.flatten(layer.input)]
        level = inputs[0][1] if inputs else 0
        level += (kind == "Conv2D" and layer.strides[0] == 2) - (
            kind in ("UpSampling2D", "Conv2DTranspose")
        )
        label = {"Add": "+", "Concatenate": "c"}.get(kind)
        if kind.startswith("Conv2D"):
            kind, label = "block" if layer.kernel_size[0] > 1 else "shortcut", str(layer.filters)
        elif not inputs or layer.name in FIELDS:
            kind, label = "end", SYMBOLS.get(layer.name, source)
        if label is None:
            reached[layer.name] = inputs[0][0], level
            continue
        edges += [(box, len(boxes)) for box, _ in inputs]
        reached[layer.name] = len(boxes), level
        boxes.append((kind, label, level))
    kinds, labels, levels = map(np.array, zip(*boxes, strict=True))
    return {"kinds": kinds, "labels": labels, "levels": levels, "edges": np.array(edges)}


def draw(figure: "Figure", numbers: Numbers) -> None:
    from matplotlib.patches import Patch

    panels = figure.subplots(2, height_ratios=[1.7, 1])
    for axes, name, title in zip(panels, ("paper", "head"), numbers["titles"], strict=True):
        _draw_graph(axes, *(numbers[f"{name}_{k}"] for k in ("kinds", "labels", "levels", "edges")))
        axes.set_title(literal(title), loc="left")
    keys = [Patch(facecolor=colour, edgecolor=GREY, label=text) for colour, text in _KINDS.values()]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys))


def _draw_graph(
    axes: "Axes", kinds: np.ndarray, labels: np.ndarray, levels: np.ndarray, edges: np.ndarray
) -> None:
    x = np.zeros(len(kinds))
    for start, end in edges:
        x[end] = max(x[end], x[start] + 1)
    y = -1.5 * levels
    # A 1 × 1 convolution beside the main path stands just before the sum that it feeds.
    for box in np.flatnonzero(kinds == "shortcut"):
        end = edges[edges[:, 0] == box, 1][0]
        if x[end] - x[box] > 1:
            x[box], y[box] = x[end] - 1, y[end] - 0.6
    for box in np.flatnonzero(kinds != "shortcut"):
        abreast = np.flatnonzero((x == x[box]) & (levels == levels[box]) & (kinds != "shortcut"))
        y[box] += _BRANCH_SPACING * ((len(abreast) - 1) / 2 - np.sum(abreast < box))
    texts = [
        axes.text(
            at_x,
            at_y,
            label,
            ha="center",
            va="center",
            fontsize=8,
            bbox={"boxstyle": "round", "facecolor": _KINDS[kind][0], "edgecolor": GREY},
        )
        for at_x, at_y, kind, label in zip(x, y, kinds, labels, strict=True)
    ]
    for start, end in edges:
        reach = x[end] - x[start]
        bend = (-1 if kinds[end] != "shortcut" else 0.4) * min(1.4 / reach, 0.6) * (reach > 1)
        arrow = {
            "arrowstyle": "-|>",
            "color": BLUE if reach > 1 else "black",
            "linewidth": 0.7,
            "connectionstyle": f"arc3,rad={bend}",
            "patchA": texts[start].get_bbox_patch(),
            "patchB": texts[end].get_bbox_patch(),
        }
        axes.annotate("", (x[end], y[end]), (x[start], y[start]), arrowprops=arrow)
    steps = np.arange(levels.max() + 1)
    axes.set_yticks(-1.5 * steps, [f"1/{2**n}" if n else "full" for n in steps])
    axes.set(xlim=(-0.7, x.max() + 0.7), ylim=(y.min() - 0.5, y.max() + 0.6), xticks=[])
    axes.set_ylabel("resolution")
    axes.spines[:].set_visible(False)
