"""Estimate the memory of a Hugging Face job from traces of the real engine. No GPU is used."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from operator import itemgetter
from typing import Any

from dsbatch.batch import divisors
from dsbatch.errors import DsbatchError, UnreadableError
from dsbatch.fit.hugging_face import forks
from dsbatch.fit.hugging_face.choices import MAX_MICRO_BATCH, Fit, is_within, last_fitting
from dsbatch.fit.hugging_face.engine_config import config_caveats, engine_config
from dsbatch.fit.hugging_face.job import FitJob
from dsbatch.fit.hugging_face.need import allocated_peak, least_bytes, need_of, sharded_bytes
from dsbatch.fit.hugging_face.notes import describe, monitor_note, notes_on
from dsbatch.fit.hugging_face.record import EvaluationFit, FitSummary
from dsbatch.fit.hugging_face.settings import MemorySettings, alternatives, with_changes
from dsbatch.fit.hugging_face.trace import AllocationTrace, ModelFacts, RankRun
from dsbatch.fit.hugging_face.workload import Caveat
from dsbatch.fit.hugging_face.world_size import MOST_GPUS, least_gpus
from dsbatch.records.candidates import Candidate

MAX_SEQ_LENGTH, MAX_TOKENS = 1 << 20, 1 << 24
_FACTS = "dsbatch.fit.hugging_face.tracing.calls:model_facts"
_TRACE = "dsbatch.fit.hugging_face.tracing.calls:trace_of"
_MOST_SCALING_ERROR = 0.03


class Estimator:
    """Each setting is traced once, at a probe micro-batch, and scaled to the other micro-batches."""

    def __init__(self, job: FitJob, budget_bytes: int, progress: Callable[[str], None]) -> None:
        if job.gpus > MOST_GPUS:
            raise UnreadableError(f"An estimate is for at most {MOST_GPUS:,} GPUs. Lower --gpus.")
        _check_tokens(job.workload.seq_length, job.sizes.micro_batch)
        self.job, self._budget, self._progress = job, budget_bytes, progress
        self._own = MemorySettings.of_job(job.config, job.workload)
        progress(f"Loading transformers, and the config of {job.workload.model}.")
        try:
            self._facts: ModelFacts = forks.call(_FACTS, job.workload, job.gpus)
        except forks.FailedCallError as error:
            raise self._untraceable(error) from error
        self._caveats = [*job.workload.caveats, *config_caveats(job.config), *self._facts.caveats]
        self._notes = [*job.notes]

    def run_of(self, changes: Mapping[str, Any], micro_batch: int, accumulation: int) -> RankRun:
        """Two micro-batches in a step allocate as any greater number does."""
        config, workload = with_changes(self.job.config, self.job.workload, changes)
        config = engine_config(config, workload, self._facts.hidden_size)
        return RankRun(workload, config, self.job.gpus, micro_batch, min(2, accumulation), self._budget)

    def estimate(self, micro_batches: Sequence[int] = (), *, has_alternatives: bool = True) -> Fit:
        _check_tokens(self.job.workload.seq_length, max(micro_batches, default=1))
        known = alternatives(self.job.config, self.job.workload) if has_alternatives else ()
        others = self._worth_tracing(self._that_start([each for each in known if each != self._own]))
        # Of two ways to offload the optimizer, the slower is traced only if nothing else will do.
        spare = [each for each in others if each.offload == 1][1:]
        own_runs = self._own_runs()
        traces, candidates = self._round(
            own_runs, [each for each in others if each not in spare], micro_batches
        )
        by_steps = {run.accumulation: trace for run, trace in zip(own_runs[1:], traces[1:], strict=True)}
        own = self._own_candidates(traces[0], by_steps, micro_batches)
        largest = max((each.micro_batch for each in own if is_within(each)), default=0)
        fit = self._fit(own + candidates, largest)
        offload = min(
            (fit.settings_of(each).offload for each in fit.candidates if is_within(each)), default=2
        )
        if offload == 2:
            candidates += self._round([], spare, micro_batches)[1]
        least = self._least_gpus(fit) if offload and has_alternatives else None
        fit = self._fit(own + candidates, largest, least)
        summary = replace(fit.summary, evaluation=self._evaluation(fit))
        if note := monitor_note(self.job, Fit(summary, fit.candidates)):
            summary = replace(summary, notes=[*summary.notes, note])
        return Fit(summary, fit.candidates).with_front()

    def _evaluation(self, fit: Fit) -> EvaluationFit | None:
        """It is traced after steps at micro-batch 1, so that only the evaluation holds the probe's batch."""
        if not (batch := self.job.workload.eval_batch):
            return None
        _check_tokens(self.job.workload.seq_length, batch)
        changes = [{}, fit.recommended.options] if fit.recommended and fit.recommended.options else [{}]
        runs = [
            replace(self.run_of(options, 1, 1), eval_batch=self._facts.probe_micro_batch)
            for options in changes
        ]
        traces = [self._checked(trace) for _, trace in sorted(self._traced(runs), key=itemgetter(0))]

        def peak_bytes(trace: AllocationTrace, size: int) -> int:
            return need_of(trace, size, self.job.gpus, is_expandable=self.job.is_expandable).peak_bytes

        def largest(trace: AllocationTrace) -> int:
            return self._largest(lambda _: trace, lambda size: peak_bytes(trace, size) <= self._budget)

        sizes = list(map(largest, traces))
        return EvaluationFit(batch, peak_bytes(traces[0], batch), sizes[0], min(batch, sizes[-1]))

    def _largest(self, trace_for: Callable[[int], AllocationTrace], fits: Callable[[int], bool]) -> int:
        """The allocated peak bounds the search, as it takes a fraction of the time of `fits`."""
        allocated = last_fitting(
            range(1, MAX_MICRO_BATCH + 1), lambda size: allocated_peak(trace_for(size), size) <= self._budget
        )
        return last_fitting(range(1, allocated + 1), fits)

    def _own_runs(self) -> list[RankRun]:
        """The job as written, and its probes with and without accumulation."""
        sizes = self.job.sizes
        steps = {min(2, sizes.per_rank), *[1] * (self._own.stage < 3)}
        exact = self.run_of({}, sizes.micro_batch, sizes.accumulation)
        return [exact, *(self._probe(self._own, each) for each in steps)]

    def _round(
        self, own_runs: list[RankRun], others: list[MemorySettings], micro_batches: Sequence[int]
    ) -> tuple[list[AllocationTrace], list[Candidate]]:
        """The traces of `own_runs`, and the candidates of the other settings."""
        others = sorted(others, key=lambda each: -each.stage)  # The slowest traces start first.
        traces: dict[int, AllocationTrace] = {}
        found: dict[MemorySettings, list[Candidate]] = {}
        for index, trace in self._traced(
            own_runs + [self._probe(each, self.job.sizes.per_rank) for each in others]
        ):
            if index < len(own_runs):
                traces[index] = self._checked(trace)
            elif isinstance(trace, DsbatchError):
                self._notes.append(f"{others[index - len(own_runs)]} is left out, as it fails: {trace}.")
            else:
                settings = others[index - len(own_runs)]
                found[settings] = self._candidates(settings, self._checked(trace), micro_batches)
        return [traces[index] for index in sorted(traces)], [
            each for key in sorted(found) for each in found[key]
        ]

    def _probe(self, settings: MemorySettings, accumulation: int) -> RankRun:
        """At ZeRO 3, accumulation takes no memory of its own. LoRA's slow traces leave it out."""
        steps = 1 if settings.stage == 3 and self.job.workload.lora else accumulation
        return self.run_of(settings.changes_from(self._own), self._facts.probe_micro_batch, steps)

    def _that_start(self, others: list[MemorySettings]) -> list[MemorySettings]:
        starting = []
        for settings in others:
            cause = self.job.refusal(settings.changes_from(self._own), self.job.sizes.micro_batch)
            if not cause and settings.stage == 3 != self._own.stage and self._facts.is_quantized:
                cause = "ZeRO 3 cannot shard weights that were quantized beforehand."
            if not cause:
                starting.append(settings)
            elif (note := f"{cause} Such settings are left out.") not in self._notes:
                self._notes.append(note)
        return starting

    def _worth_tracing(self, others: list[MemorySettings]) -> list[MemorySettings]:
        """ZeRO 3 with checkpointing always stays, as the search for more GPUs starts from it."""
        too_large = [
            each
            for each in others
            if least_bytes(each, self._facts, self._probe(each, 1)) > self._budget
            and not (each.stage == 3 and each.checkpointing)
        ]
        if too_large:
            self._notes.append("Settings whose model state alone is too large are left out.")
        return [each for each in others if each not in too_large]

    def _traced(self, runs: Sequence[RankRun]) -> Iterator[tuple[int, Any]]:
        for done, (index, trace) in enumerate(forks.calls(_TRACE, [(run,) for run in runs]), 1):
            run = runs[index]
            what = MemorySettings.of_job(run.config, run.workload)
            where = f", on {run.gpus} GPUs" * (run.gpus != self.job.gpus)
            self._progress(f"Traced {done} of {len(runs)}: {what}{where}.")
            yield index, trace

    def _checked(self, trace: AllocationTrace | DsbatchError) -> AllocationTrace:
        if isinstance(trace, DsbatchError):
            raise self._untraceable(trace) if isinstance(trace, forks.FailedCallError) else trace
        self._caveats += trace.caveats
        return trace

    def _untraceable(self, error: DsbatchError) -> UnreadableError:
        return UnreadableError(
            f"{self.job.workload.model} cannot be traced with this job's settings ({error}). "
            "If the job does run, measure it with `dsbatch tune`."
        )

    def _candidate(self, changes: dict[str, Any], trace: AllocationTrace, micro_batch: int) -> Candidate:
        job, accumulation = self.job, self._accumulation(micro_batch)
        need = need_of(trace, micro_batch, job.gpus, is_expandable=job.is_expandable)
        return Candidate(
            1,
            micro_batch,
            micro_batch * accumulation * job.sizes.data_parallel,
            job.sizes.data_parallel,
            accumulation,
            options=changes,
            peak_bytes=[need.peak_bytes],
            budget_bytes=[self._budget],
            parts_bytes=need.parts_bytes,
            allocated_bytes=[need.allocated_bytes],
            host_bytes=need.host_bytes,
            peak_phase=need.phase,
            excluded=job.refusal(changes, micro_batch),
        )

    def _accumulation(self, micro_batch: int) -> int:
        """The one that keeps the global batch, if there is one, and else the job's own."""
        steps, rest = divmod(self.job.sizes.per_rank, micro_batch)
        return self.job.sizes.accumulation if rest else steps

    def _candidates(
        self, settings: MemorySettings, trace: AllocationTrace, micro_batches: Sequence[int]
    ) -> list[Candidate]:
        """Unless some are asked for: micro-batch 1, and the largest that fits and keeps the global batch."""
        at = cache(lambda size: self._candidate(settings.changes_from(self._own), trace, size))
        sizes = [size for size in self._divisors() if allocated_peak(trace, size) <= self._budget]
        fitting = (size for size in reversed(sizes) if is_within(at(size)))
        return [at(size) for size in sorted({*micro_batches} or {1, next(fitting, 1)})]

    def _own_candidates(
        self, exact: AllocationTrace, probes: Mapping[int, AllocationTrace], micro_batches: Sequence[int]
    ) -> list[Candidate]:
        sizes = self.job.sizes

        def probe(size: int) -> AllocationTrace:
            return probes.get(self._accumulation(size)) or probes[max(probes)]

        at = cache(
            lambda size: self._candidate({}, exact if size == sizes.micro_batch else probe(size), size)
        )
        scaled = allocated_peak(probe(sizes.micro_batch), sizes.micro_batch)
        if allocated_peak(exact, sizes.micro_batch) > (1 + _MOST_SCALING_ERROR) * scaled:
            self._caveats.append(Caveat("memory that is not in proportion to the micro-batch", "higher"))
        largest = self._largest(probe, lambda size: is_within(at(size)))
        if largest and self.job.refusal({}, largest):
            largest = max((size for size in self._divisors() if size < largest), default=0)
        nearby = (size for size in self._divisors() if size <= max(2 * largest, sizes.micro_batch))
        return [at(size) for size in sorted({*(micro_batches or nearby), sizes.micro_batch, largest or 1})]

    def _divisors(self) -> list[int]:
        sizes = (size for size in divisors(self.job.sizes.per_rank) if size <= MAX_MICRO_BATCH)
        return [size for size in sizes if not self.job.refusal({}, size)]

    def _least_gpus(self, fit: Fit) -> int | None:
        lean = [
            each for each in fit.candidates if (at := fit.settings_of(each)).stage == 3 and not at.offload
        ]
        if not (start := min(lean, key=lambda each: each.highest_peak_bytes, default=None)):
            return None
        parts = start.parts_bytes or {}
        if sum(parts[name] for name in ("activations", "logits", "context", "nccl")) > self._budget:
            return 0
        run = self.run_of(start.options, start.micro_batch, self.job.sizes.per_rank)

        def needs_on(worlds: Sequence[int]) -> dict[int, int]:
            traces = self._traced([replace(run, gpus=gpus) for gpus in worlds])
            return {
                worlds[index]: need_of(
                    self._checked(trace), run.micro_batch, worlds[index], is_expandable=self.job.is_expandable
                ).peak_bytes
                for index, trace in traces
            }

        sharded = sharded_bytes(self._facts, run)
        return least_gpus(self.job.gpus, start.highest_peak_bytes, sharded, self._budget, needs_on)

    def _fit(self, candidates: list[Candidate], largest: int, least: int | None = None) -> Fit:
        job, caveats = self.job, list(dict.fromkeys(self._caveats))
        if raising := [caveat.what for caveat in caveats if "higher" in caveat.direction]:
            reason = f"The estimate does not model {', '.join(raising)}."
            candidates = [replace(each, excluded=reason) for each in candidates]
        own = self.run_of({}, 1, 1)
        summary = FitSummary(
            job.source.name,
            job.gpus,
            self._budget,
            job.sizes.micro_batch,
            job.sizes.global_batch,
            self._own.options(),
            describe(own, self._facts),
            self._facts.parameters,
            self._facts.trainable_parameters,
            largest,
            least,
            may_be_lower=any("lower" in caveat.direction for caveat in caveats),
            may_be_higher=bool(raising),
            caveats=[str(each) for each in caveats],
            notes=[*self._notes, *notes_on(job, self._facts)],
        )
        return Fit(summary, candidates)


def _check_tokens(length: int, micro_batch: int) -> None:
    if length > MAX_SEQ_LENGTH or length * micro_batch > MAX_TOKENS:
        raise UnreadableError(
            f"An estimate is for at most {MAX_SEQ_LENGTH:,} tokens in a sample, and {MAX_TOKENS:,} in a "
            "micro-batch. Lower the length or the micro-batch."
        )
