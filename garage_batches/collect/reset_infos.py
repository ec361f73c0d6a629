"""Telling the infos of resets from those of steps."""

from collections.abc import Iterable
from typing import Any

from garage_batches.collect import final_infos
from garage_batches.collect.autoreset import Call


class ResetInfos:
    """Picks out the infos of resets, where one vector step has them beside the ending step's.

    Attributes:
        keys: Those of the latest explicit reset that no step has had since.
    """

    def __init__(self, keys: Iterable[str] = ()) -> None:
        self.keys = set(keys)

    def of_reset(self, infos: Any, *, single: bool) -> Any:
        """The infos that `reset` returned, with an entry for each environment."""
        infos = infos and [infos] if single else infos
        self.keys = final_infos.keys_in(infos)
        return infos

    def of_call(self, call: Call) -> Any:
        """The infos of the environments that a vector step has reset, or None."""
        if not call.any_fresh:
            if self.keys and call.infos:
                self.keys -= final_infos.keys_in(call.infos)
            return None
        if call.mixed_keys:
            return final_infos.without_finals(call.reset_infos, *(call.mixed_keys - self.keys))
        return call.reset_infos
