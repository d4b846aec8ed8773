"""The limit on the work of reading a script. It is counted in units, so it does not vary with the load."""

from collections.abc import Iterable
from dataclasses import dataclass

from dsbatch.errors import UnreadableError
from dsbatch.job_files.shell.text import Mark, Text

MAX_WORK = 2_500_000
UNITS_PER_SECOND = 3_000_000
"""The rate that the charges are chosen for. `benchmarks/script_limits.py` shows one that is too low."""
COPIED_PER_UNIT = 16
"""How many characters or array items can be copied for one unit."""


@dataclass
class WorkBudget:
    mark: Mark
    """The statement that is being run, which a refusal names."""
    spent: int = 0

    def spend(self, units: int) -> None:
        self.spent += units
        if self.spent > MAX_WORK:
            raise self.limit_error()

    def spend_on(self, texts: Iterable[Text], each: int = 4) -> None:
        """Charge for scanning `texts`, and `each` units for every one of them."""
        for text in texts:
            self.spend(each + text.weight)

    def limit_error(self) -> UnreadableError:
        return UnreadableError(
            f"{self.mark.file}:{self.mark.line}: "
            "The script nests, repeats or expands past the limit of dsbatch's interpreter. "
            "Give a script that holds just the launch."
        )
