"""What `check_port` returns."""

import os
from dataclasses import dataclass

from ampbridge.comparison.report.page import comparison_page
from ampbridge.comparison.report.verdict import verdict_lines
from ampbridge.comparison.result import Comparison, Difference
from ampbridge.files.text import write_text
from ampbridge.layouts.pairs import Pairing
from ampbridge.spec.checks import printable


@dataclass(frozen=True, repr=False)
class PortCheck:
    """Whether a port trains as its original does. Print it for the verdict. It is true if they match.

    Args:
        comparison: Both runs' losses, and how far apart their tensors are. A is the original, and B the port.
        pairing: Which tensor is which. It can be the `mapping` of `copy_weights` and of `load`.
    """

    comparison: Comparison
    pairing: Pairing

    @property
    def match(self) -> bool:
        """Whether every loss, gradient and weight had the same bits, in runs that did train."""
        return self.comparison.matches

    @property
    def first_difference(self) -> Difference | None:
        """The `step`, the `stage`, the layer or `tensor` and the likely `cause`, or None if nothing differs."""
        return self.comparison.difference

    def html(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained page, with the verdict, both loss curves and the tensors that differ.

        Args:
            path: The file to write.
        """
        write_text(path, comparison_page(self.comparison, "ampbridge.check_port"))

    def __bool__(self) -> bool:
        return self.match

    def __repr__(self) -> str:
        result = self.comparison
        legend = [] if result.difference is None else [f"A is {result.a.name}, and B is {result.b.name}."]
        return "\n".join([*verdict_lines(result), *map(printable, [*legend, *result.notes])])
