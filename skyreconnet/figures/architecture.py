"""Figure 1, traced from the Keras graphs: the paper's network at three depths, and the fast one."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from resunet_cmb.common.graphs import depths, draw_graph, trace
from resunet_cmb.common.plotting import ORANGE, SKY, Numbers, literal
from skyreconnet.figures.trials import Trials
from skyreconnet.network.storage import load_model, model_record

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_PANELS = ("paper", "unet", "block", "fast")
_KINDS = {"plain": "convolution", "dilated": "dilated\nconvolution", "prelu": "PReLU"}
_KINDS |= {"norm": "batch\nnorm", "join": "join", "project": "1 × 1\nconvolution", "add": "add"}


def compute(study: Trials) -> Numbers:
    from skyreconnet.network.architectures import build_skyreconnet

    given = {model_record(path).preset: path for path in study.models}
    paper = load_model(given["paper"]) if "paper" in given else build_skyreconnet()
    fast = load_model(given.get("fast"))
    source = given["paper"].name if "paper" in given else "with our default widths"
    graphs = {
        "paper": _graph(paper, _whole_unets),
        "unet": _graph(paper, lambda name: _match(r"unet1_([^_]+)", name)),
        "block": _graph(paper, _first_block),
        "fast": _graph(fast, _whole_unets),
    }
    titles = [
        f"The paper's network ({source}): {paper.count_params():,} weights",
        "One of its U-Nets. Each encoder, decoder and 'last' is one block",
        "One block: two mixed layers and a residual connection",
        f"The fast network ({given['fast'].name if 'fast' in given else 'shipped'}): "
        f"{fast.count_params():,} weights",
    ]
    arrays = {f"{panel}_{k}": v for panel, graph in graphs.items() for k, v in graph.items()}
    return {**arrays, "titles": np.array(titles)}


def draw(figure: "Figure", numbers: Numbers) -> None:
    panels = figure.subplots(len(_PANELS), height_ratios=[1.6, 1.9, 1.3, 1.2])
    for axes, panel, title in zip(panels, _PANELS, numbers["titles"], strict=True):
        graph = {key: numbers[f"{panel}_{key}"] for key in ("names", "shapes", "edges", "weights")}
        _draw_graph(axes, by_resolution=panel == "unet", **graph)
        axes.set_title(literal(title), loc="left")
    figure.supxlabel("Each box gives the shape of its output. Orange ones are trained.", fontsize=9)


def _match(pattern: str, name: str) -> str | None:
    return found[1] if (found := re.match(pattern, name)) else None


def _whole_unets(name: str) -> str:
    return _match(r"(unet\d)_", name) or name


def _first_block(name: str) -> str | None:
    return "input" if name == "split" else _match(r"unet1_encoder1_(.+)", name)


def _graph(model: Any, box_of: Callable[[str], str | None]) -> dict[str, np.ndarray]:
    """Merge the layers into the boxes that `box_of` names, and drop those that it does not."""
    from keras import tree

    boxes, edges = trace(model, lambda layer: box_of(layer.name), passing=False)
    outputs = [tree.flatten(layers[-1].output)[0] for layers in boxes.values()]
    return {
        "names": np.array(list(boxes)),
        "shapes": np.array(["×".join(map(str, output.shape[1:])) for output in outputs]),
        "weights": np.array([sum(x.count_params() for x in layers) for layers in boxes.values()]),
        "edges": edges,
    }


def _draw_graph(
    axes: "Axes",
    names: np.ndarray,
    shapes: np.ndarray,
    edges: np.ndarray,
    weights: np.ndarray,
    by_resolution: bool,
) -> None:
    x = depths(edges, len(names))
    if by_resolution:
        y = np.log2([int(shape.split("×")[0]) for shape in shapes])
        # A step to another resolution goes straight up or down, which halves the width.
        x = np.cumsum(np.diff(y, prepend=y[0]) == 0)
    else:
        y = np.array([np.sum(x[n:] == at) - (np.sum(x == at) + 1) / 2 for n, at in enumerate(x)])
    labels = [
        f"{_KINDS.get(name.split('_')[-1], name.replace('_', ' '))}\n{shape}"
        for name, shape in zip(names, shapes, strict=True)
    ]
    colours = [ORANGE if count else SKY for count in weights]
    # Arrows bend enough to clear the boxes that stand side by side between their ends.
    above = 0.65 if by_resolution else 0.8 + 0.17 * y.max()
    sides = np.where(y[edges[:, 0]] >= 0, above, -0.45)
    draw_graph(axes, x, y, labels, colours, edges, sides=sides, fontsize=7)
