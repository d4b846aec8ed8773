"""Reading a trial's speed, batch sizes and memory from what it prints."""

import math
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from dsbatch.batch import Sizes
from dsbatch.errors import UnreadableError, did_you_mean
from dsbatch.units import GIB, MIB

_DIGITS = r"[0-9]+(?:\.[0-9]*)?(?:[eE][-+]?[0-9]+)?"
_NOT_FINITE = r"(?<![A-Za-z])(?i:nan|inf(?:inity)?)(?![a-z])"
_NUMBER = rf"(-?(?:{_DIGITS}|{_NOT_FINITE}))"
_STEP = r"([0-9]{1,12})"
_SMALLEST, _LARGEST = 1e-50, 1e50
"""A figure in this range still fits a record after it is multiplied or divided by a batch size or a unit."""
RECORDABLE_RANGE = f"0 or a magnitude from {_SMALLEST:g} to {_LARGEST:g}"
WHOLE_RUN = "train_runtime"
"""The unit of a Trainer's trial that ran to its end with no steps timed."""
_COUNT = r"([0-9][0-9,]{0,14})"
_WORDS = {"micro_batch": "micro-batch", "accumulation": "accumulation", "global_batch": "global batch"}


def is_recordable(number: str) -> bool:
    """Whether a study can record this number. It takes the text, in which 1e-999 has not become 0."""
    return _SMALLEST <= abs(float(number)) <= _LARGEST or bool(re.fullmatch(r"[-+]?[0.]+([eE].*)?", number))


class Reading(NamedTuple):
    metric: float
    samples_per_second: float | None


class Reader(ABC):
    """Parses the log of one trial, line by line."""

    unit = ""
    iterations = 100
    """The default number of iterations to time."""
    missing = ""
    """The hint to show when a run succeeds but `reading` is None."""
    is_minimized = False
    allows_negative = False
    size_patterns: tuple[tuple[str, str], ...] = ()
    """Pairs of a size's name and the log pattern that states it, with # for the number."""

    def __init__(self, sizes: Sizes, iterations: int) -> None:
        self.sizes, self.iterations = sizes, iterations or self.iterations
        self.peak_bytes: dict[int, int] = {}
        self._stated: dict[str, set[int]] = defaultdict(set)
        self._timed: dict[int, float] = {}
        """For each logged iteration, the mean seconds per iteration since the previous log line."""
        self._unusable_figure = self._unusable_peak = ""

    def read(self, line: str) -> None:
        for name, pattern in self.size_patterns:
            if match := re.search(pattern.replace("#", _COUNT), line):
                self._stated[name].add(int(match[1].replace(",", "")))
        self._read(line)

    @property
    def has_enough(self) -> bool:
        spans = self._spans()
        return bool(self._timed and self.other_sizes) or (bool(spans) and spans[-1][1] >= self.iterations)

    @property
    def other_sizes(self) -> str:
        """A description of the sizes in the log that differ from those asked for. Empty if none does."""
        return " and ".join(
            f"{word} {min(self._stated[name])}, not {getattr(self.sizes, name)}"
            for name, word in _WORDS.items()
            if self._stated.get(name) and getattr(self.sizes, name) not in self._stated[name]
        )

    def reading(self) -> Reading | None:
        """The trial's result. None if the log has none, or if it uses a figure that cannot be recorded."""
        reading = self._reading()
        wrong = [each for each in reading or () if each is not None and not is_recordable(str(each))]
        if self._unusable_peak:
            cause = f"a peak memory of {self._unusable_peak}"
        elif wrong:
            cause = f"the figure {self._unusable_figure if math.isnan(wrong[0]) else wrong[0]}"
        else:
            return reading
        self.missing = (
            f"It gives {cause}, which is not a usable measurement. A figure must be {RECORDABLE_RANGE}"
            f"{'' if self.allows_negative else ', and not negative'}. Check what the program prints."
        )
        return None

    @abstractmethod
    def _reading(self) -> Reading | None: ...

    @abstractmethod
    def _read(self, line: str) -> None: ...

    def _figure(self, number: str) -> float:
        """The number, or NaN if it is unusable. NaN fails the trial only if it reaches the result."""
        if is_recordable(number) and (self.allows_negative or float(number) >= 0):
            return float(number)
        self._unusable_figure = _shortened(number)
        return math.nan

    def _record_peak(self, rank: int, number: str, unit_bytes: int) -> None:
        if not is_recordable(number) or float(number) < 0:
            self._unusable_peak = _shortened(number)
        elif amount := round(float(number) * unit_bytes):
            self.peak_bytes[rank] = max(self.peak_bytes.get(rank, 0), amount)

    def _spans(self) -> list[tuple[int, int, float]]:
        """The timed intervals, as start iteration, end iteration and mean seconds per iteration.

        The first log line and the first tenth of the iterations are left out as warm-up.
        """
        ends = list(self._timed)
        origin = max(0, 2 * ends[0] - ends[1]) if ends[1:] else 0  # The run may be a resumed one.
        spans = [(start - origin, end - origin, self._timed[end]) for start, end in pairwise(ends)]
        spans = [span for span in spans if span[1] > span[0] >= self.iterations // 10]
        return [span for number, span in enumerate(spans) if not number or span[0] < self.iterations]

    def _mean_seconds(self) -> float | None:
        """The mean seconds per iteration. If the run ended during warm-up, its last log line is used."""
        spans = self._spans() or [(0, 1, seconds) for seconds in list(self._timed.values())[-1:]]
        count = sum(end - start for start, end, _ in spans)
        return sum((end - start) * seconds for start, end, seconds in spans) / count if count else None

    def _rate(self, samples: int) -> float | None:
        seconds = self._mean_seconds()
        return samples / seconds if seconds else None


def _shortened(number: str) -> str:
    return number if len(number) <= 40 else f"{number[:20]}… ({len(number):,} characters)"


class DeepSpeedReader(Reader):
    unit, iterations = "samples/s", 30
    missing = "DeepSpeed logs its throughput from the third step on. For Hugging Face, use --metric trainer."
    size_patterns = (
        ("micro_batch", r"\btrain_micro_batch_size_per_gpu \.* #"),
        ("accumulation", r"\bgradient_accumulation_steps \.+ #"),
        ("global_batch", r"\btrain_batch_size \.+ #"),
    )
    _average: float | None = None

    def _reading(self) -> Reading | None:
        rate = self._average or self._rate(self.sizes.global_batch)
        return Reading(rate, rate) if rate else None

    def _read(self, line: str) -> None:
        total = self.sizes.global_batch
        if match := re.search(rf"steps: {_STEP} .*iter time \(s\): {_NUMBER} samples/sec: {_NUMBER}", line):
            seconds, rate = self._figure(match[2]), self._figure(match[3])
            self._timed[int(match[1])] = total / rate if rate else 0
            is_rounding = abs(seconds * rate - total) <= 0.0006 * (seconds + rate)
            if not math.isnan(seconds * rate):
                self._stated["global_batch"].add(total if is_rounding else round(seconds * rate))
        elif match := re.search(rf"global_step={_STEP}, RunningAvgSamplesPerSec={_NUMBER}", line):
            self._average = self._figure(match[2])
            self._timed[steps := int(match[1])] = 0
            if (micro_steps := re.search(rf"epoch=0/micro_step={_STEP}", line)) and steps:
                self._stated["accumulation"].add(round(int(micro_steps[1]) / steps))
        if match := re.search(rf"MaxMemAllocated={_NUMBER}GB", line):
            self._record_peak(0, match[1], GIB)


class TrainerReader(Reader):
    """The steps are timed by `launching/site/sitecustomize.py`, unless the command discards PYTHONPATH."""

    unit, is_minimized, iterations = "s/step", True, 20
    missing = "No Trainer took a step. For a script that calls DeepSpeed itself, use --metric deepspeed."
    size_patterns = (
        ("micro_batch", r"Instantaneous batch size per device = #"),
        ("accumulation", r"Gradient Accumulation steps = #"),
        ("global_batch", r"Total train batch size .*= #"),
    )
    _runtime: float | None = None
    _samples_per_second: float | None = None

    def _reading(self) -> Reading | None:
        if seconds := self._mean_seconds():
            return Reading(seconds, self.sizes.global_batch / seconds)
        self.unit = WHOLE_RUN
        return Reading(self._runtime, self._samples_per_second or None) if self._runtime else None

    def _read(self, line: str) -> None:
        if match := re.search(rf"dsbatch: step {_STEP} took {_NUMBER} s", line):
            self._timed[int(match[1])] = self._figure(match[2])
        sign = r"""['"]?\s*[:=]\s*['"]?"""
        if match := re.search(rf"\btrain_runtime{sign}(?:(\d+) days?, )?(\d+):(\d+):{_NUMBER}", line):
            parts = zip(match.groups("0"), (86_400, 3600, 60, 1), strict=True)
            self._runtime = self._runtime or sum(self._figure(count) * unit for count, unit in parts)
        elif match := re.search(rf"\btrain_runtime{sign}{_NUMBER}", line):
            self._runtime = self._figure(match[1])
        if match := re.search(rf"\btrain_samples_per_second{sign}{_NUMBER}", line):
            self._samples_per_second = self._figure(match[1])


class MegatronReader(Reader):
    unit = "samples/s"
    missing = "Megatron's last rank prints the times, so the command must forward that rank's output."
    size_patterns = (
        ("micro_batch", r"\bmicro_batch_size \.+ #"),
        ("global_batch", r"\| global batch size: +#"),
    )

    def _reading(self) -> Reading | None:
        rate = self._rate(self.sizes.global_batch)
        return Reading(rate, rate) if rate else None

    def _read(self, line: str) -> None:
        if match := re.search(
            rf"iteration +{_STEP}/.*elapsed time per iteration \((m?s)\): +{_NUMBER}", line
        ):
            self._timed[int(match[1])] = self._figure(match[3]) / (1000 if match[2] == "ms" else 1)
        elif match := re.search(rf"\[Rank (\d+)\].* memory \(MB\).* max reserved: {_NUMBER}", line):
            self._record_peak(int(match[1]), match[2], MIB)


class MMEngineReader(Reader):
    """MMEngine counts micro-batches as iterations, and prints its sizes in the config at start-up."""

    unit, is_minimized = "s/iteration", True
    missing = "MMEngine logs a time every few iterations. Is the run shorter than its logger's interval?"
    size_patterns = (("accumulation", r"\b(?:accumulative_counts|gradient_accumulation_steps)=#"),)
    _is_in_loader = False

    def _reading(self) -> Reading | None:
        seconds = self._mean_seconds()
        return (
            Reading(seconds, self.sizes.micro_batch * self.sizes.data_parallel / seconds) if seconds else None
        )

    def _read(self, line: str) -> None:
        if not line.startswith(" "):
            self._is_in_loader = line.startswith("train_dataloader = ")
        if self._is_in_loader and (match := re.search(r"\bbatch_size=(\d+)", line)):
            self._stated["micro_batch"].add(int(match[1]))
        position = rf"(?:\[ *{_STEP}\])?\[ *{_STEP}/{_STEP}\]"
        if match := re.search(rf"\(train\) +{position}.* time: {_NUMBER}", line):
            self._timed[(int(match[1] or 1) - 1) * int(match[3]) + int(match[2])] = self._figure(match[4])
            if match := re.search(rf" memory: {_NUMBER}", line):
                self._record_peak(0, match[1], MIB)


class PatternReader(Reader):
    """Reads the metric with the user's regular expression. The last match in the log counts."""

    unit, allows_negative = "metric", True
    missing = "The --metric pattern matched no number."
    size_patterns = (
        *DeepSpeedReader.size_patterns,
        *TrainerReader.size_patterns,
        *MegatronReader.size_patterns,
    )
    pattern: re.Pattern[str]
    _value: float | None = None

    def _reading(self) -> Reading | None:
        return None if self._value is None else Reading(self._value, None)

    def _read(self, line: str) -> None:
        for match in self.pattern.finditer(line):
            text = re.sub(r"(?<=\d),(?=\d{3}\b)", "", match[1] or "")
            number = re.search(rf"-?(?:\.?{_DIGITS}|{_NOT_FINITE})", text)
            if number and number[0].count(".") < 2:
                self._value = self._figure(number[0])


READERS: dict[str, type[Reader]] = {
    "deepspeed": DeepSpeedReader,
    "trainer": TrainerReader,
    "megatron": MegatronReader,
    "mmengine": MMEngineReader,
}


@dataclass(frozen=True)
class Metric:
    name: str
    """The name of a built-in reader, or a regular expression."""
    is_minimized: bool
    iterations: int

    @classmethod
    def parse(cls, name: str, *, maximize: bool, minimize: bool, iterations: int = 0) -> "Metric":
        if name in READERS:
            if maximize or minimize:
                raise UnreadableError(
                    f"--metric {name} always optimizes speed. Drop --maximize and --minimize."
                )
            return cls(name, READERS[name].is_minimized, iterations)
        try:
            groups = re.compile(name).groups
        except (re.error, OverflowError, RecursionError) as error:
            raise UnreadableError(f"--metric is not a regular expression ({error}). Fix it.") from error
        if groups != 1:
            raise UnreadableError(
                f"--metric {name} is neither a reader nor a pattern with one group, such as "
                f"'speed: ([0-9.]+)'. {did_you_mean(name, READERS)}"
            )
        if maximize == minimize:
            raise UnreadableError("A --metric pattern needs a direction. Give --maximize or --minimize.")
        return cls(name, minimize, iterations)

    @property
    def unit(self) -> str:
        return READERS.get(self.name, PatternReader).unit

    def reader(self, sizes: Sizes) -> Reader:
        if self.name in READERS:
            return READERS[self.name](sizes, self.iterations)
        reader = PatternReader(sizes, self.iterations)
        reader.pattern = re.compile(self.name)
        return reader
