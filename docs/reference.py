"""Print reference.md from the docstrings: python docs/reference.py > docs/reference.md"""

import dataclasses
import inspect
import re
import textwrap
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import resunet_cmb
import skyreconnet
from resunet_cmb.common.flat_skies import Sky
from resunet_cmb.reconstruction import Reconstruction
from resunet_cmb.spectra.amplitude import Amplitude
from resunet_cmb.spectra.band_powers import BandPowers
from resunet_cmb.spectra.cross import CrossSpectrum

RESULTS = Sky, Reconstruction, BandPowers, Amplitude, CrossSpectrum


def call(name: str, function: Any) -> str:
    whole = inspect.signature(function)
    plain = [one.replace(annotation=one.empty) for one in whole.parameters.values()]
    signature = inspect.Signature([one for one in plain if one.name != "self"])
    return f"```\n{textwrap.fill(f'{name}{signature}', 100, subsequent_indent='    ')}\n```"


def prose(thing: Any) -> str:
    """A docstring, with its arguments or attributes as a list."""
    text, *listed = re.split(r"\n\n(?:Args|Attributes):\n", inspect.getdoc(thing) or "")
    items = re.findall(r"^    (\w[\w, ]*): (.*(?:\n {8}.*)*)", "".join(listed), re.MULTILINE)
    lines = (f"- `{names}`: {' '.join(meaning.split())}" for names, meaning in items)
    return f"{text}\n\n{'\n'.join(lines)}".strip()


def of_class(kind: type) -> Iterator[str]:
    yield prose(kind)
    is_data = dataclasses.is_dataclass(kind)
    fields = [f.name for f in dataclasses.fields(kind)] if is_data else getattr(kind, "_fields", [])
    if public := [f"`{name}`" for name in fields if not name.startswith("_")]:
        yield f"Fields: {', '.join(public)}."
    for name, member in inspect.getmembers_static(kind):
        is_value = isinstance(member, property | cached_property)
        if not name.startswith("_") and (is_value or inspect.isfunction(member)):
            yield f"#### `.{name}`"
            yield from [prose(member)] if is_value else [call(name, member), prose(member)]


def blocks() -> Iterator[str]:
    yield "# Python reference\n\nMade from the docstrings by `docs/reference.py`."
    for package, results in ((resunet_cmb, RESULTS), (skyreconnet, ())):
        yield f"## `{package.__name__}`\n\n{prose(package)}"
        for thing in (*(getattr(package, name) for name in package.__all__), *results):
            yield f"### `{thing.__name__}`"
            if inspect.isclass(thing):
                yield from of_class(thing)
            else:
                yield from (call(thing.__name__, thing), prose(thing))


if __name__ == "__main__":
    print("\n\n".join(filter(None, blocks())))
