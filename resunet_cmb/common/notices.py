"""How the libraries speak. They never print.

- What was chosen, dropped or assumed for the user is a `Note`, through `warnings`.
- Progress goes to the "resunet_cmb" logger.
- Messages name options as Python does, in backticks: `pol_mask`, `method="network"`. The
  commands show those as their own flags.
"""

import logging
import warnings

log = logging.getLogger("resunet_cmb")


class Note(UserWarning):
    """Nothing is known to be wrong, but the input left us a choice."""


def note(message: str) -> None:
    warnings.warn(message, Note, stacklevel=2)


def listing(names: list[str], most: int = 16) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
