"""Predict candidates from a profile."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from dsbatch.batch import Sizes, data_parallel, solve
from dsbatch.cost_model.calibration import correction_of
from dsbatch.cost_model.costs import Costs, interpolate
from dsbatch.cost_model.cuts import Cuts, best_cuts, check_stages, quick_cuts
from dsbatch.cost_model.profile import Profile
from dsbatch.errors import DsbatchError
from dsbatch.job_files.settings import Settings, with_options
from dsbatch.records.candidates import Candidate
from dsbatch.records.pareto import mark_front

_EFFORT = 1e8
"""Array elements to spend on the cuts of all candidates together: about half a second."""
_REFINED = 3
"""This many of the fastest candidates divide the same effort again, if their cuts are not proved best."""
_WORTH_IT = 0.97
"""A setting must cut time or memory to below this fraction, or its gain cannot be told from noise."""


def profile_sizes(wanted: Collection[int], count: int) -> list[int]:
    """Up to `count` of the wanted micro-batches, spaced geometrically over their range."""
    low, high = min(wanted), max(wanted)
    if len(wanted) <= count:
        return sorted(wanted)
    targets = np.geomspace(low, high, count)
    return sorted({min(wanted, key=lambda size: abs(np.log(size / target))) for target in targets})


class Planner:
    def __init__(self, profile: Profile, budgets: Sequence[int], slowdowns: Sequence[float] = ()) -> None:
        """`budgets` has one budget in bytes for each rank to plan for.

        `slowdowns` has each stage's measured time relative to the profile, if a running job has shown that.
        """
        self._profile, self._budgets = profile, list(budgets)
        self._correction = correction_of(profile)
        if least := min(slowdowns, default=0):
            relative = tuple(each / least for each in slowdowns)
            self._correction = replace(self._correction, time_factor=least, slowdowns=relative)

    def plan(self, asked: Sequence[Candidate], precisions: Collection[str] = ()) -> list[Candidate]:
        """Predict each combination with the job's own settings, and with others that improve on them."""
        effort = _EFFORT / len(asked) / len(self._profile.passes)
        plain: list[Candidate] = []
        fastest: list[Candidate] = []
        others: list[Candidate] = []
        for combination in asked:
            try:
                own, *variants = self._variants(combination, precisions, effort)
            except DsbatchError as error:
                plain.append(replace(combination, error=str(error)))
                continue
            plain.append(own)
            useful = [each for each in variants if not any(_is_as_good(by, each) for by in (own, *variants))]
            best = max([own, *useful], key=lambda each: (each.fits, each.samples_per_second))
            for each in useful:
                (fastest if each is best and each.fits else others).append(each)
        listed = [*plain, *fastest, *others]
        fitting = [index for index, each in enumerate(listed) if each.fits]
        for index in sorted(fitting, key=lambda index: -listed[index].samples_per_second)[:_REFINED]:
            listed[index] = self._refined(listed[index])
        marked = mark_front(listed)
        return [each for index, each in enumerate(marked) if each.pareto or index < len(plain) + len(fastest)]

    def predict(
        self,
        stages: int,
        sizes: Sizes,
        settings: Settings | None = None,
        cuts: list[int] | None = None,
        effort: float = _EFFORT / 30,
        running_cuts: Sequence[int] = (),
    ) -> Candidate:
        """Predict one candidate, with the given `cuts` or else the best ones.

        A job that is running at `running_cuts` waits for the answer, and so gets a quicker search.
        """
        profile, data_parallel_size = self._profile, sizes.data_parallel
        settings = settings or profile.settings
        costs = Costs(profile, settings, sizes, self._correction)
        if cuts is None and stages > 1:
            budgets = [
                min(self._budgets[stage * data_parallel_size :][:data_parallel_size])
                for stage in range(stages)
            ]
            if running_cuts:
                chosen = quick_cuts(costs, budgets, effort, running_cuts)
            else:
                chosen = best_cuts(costs, budgets, effort)
        else:
            chosen = Cuts(cuts or [], 0.0 if stages == 1 else None, costs.seconds_with(cuts or []))
        peaks, headroom = costs.stage_bytes(chosen.cuts)
        return Candidate(
            stages,
            sizes.micro_batch,
            sizes.global_batch,
            data_parallel_size,
            sizes.accumulation,
            chosen.cuts,
            settings.options(profile.job),
            chosen.seconds,
            np.repeat(peaks.astype(int), data_parallel_size).tolist(),
            idle_bytes=[profile.idle_bytes] * stages * data_parallel_size,
            budget_bytes=self._budgets,
            headroom_bytes=np.repeat(headroom.astype(int), data_parallel_size).tolist(),
            extrapolated=stages * data_parallel_size > profile.gpus
            or sizes.micro_batch > profile.micro_batches[-1],
            cut_gap=chosen.gap,
        )

    def with_speed_options(self, stages: int, sizes: Sizes, cuts: list[int] | None) -> Candidate:
        """The best prediction with any of the profiled options that leave the numerical results alone."""
        profile, own = self._profile, self._profile.settings
        best = self.predict(stages, sizes, cuts=cuts)
        if profile.fused_weights:  # It is never slower, and needs less memory.
            own = replace(own, fused=True)
            best = self.predict(stages, sizes, own, cuts)
        if not own.channels_last and profile.passes_of(replace(own, channels_last=True)):
            layers = self._channels_last_layers(own, sizes)
            other = self.predict(stages, sizes, replace(own, channels_last=layers), cuts)
            if other.fits >= best.fits and _WORTH_IT * other.samples_per_second > best.samples_per_second:
                return other
        return best

    def _refined(self, candidate: Candidate) -> Candidate:
        if candidate.cut_gap == 0:
            return candidate
        assert candidate.accumulation and candidate.data_parallel
        sizes = Sizes(candidate.micro_batch, candidate.accumulation, candidate.data_parallel)
        settings = Settings.of(with_options(self._profile.job, candidate.options))
        again = self.predict(candidate.stages, sizes, settings, effort=_EFFORT / _REFINED)
        return max(again, candidate, key=lambda each: each.samples_per_second)

    def _variants(self, asked: Candidate, precisions: Collection[str], effort: float) -> Iterator[Candidate]:
        """The predictions for a combination under each usable choice of settings, the job's own first."""
        profile, own, stages = self._profile, self._profile.settings, asked.stages
        data_parallel_size = data_parallel(len(self._budgets), pp=stages)
        sizes = solve(data_parallel_size, global_batch=asked.global_batch, micro_batch=asked.micro_batch)
        check_stages(profile.trainable, stages)
        if stages > profile.most_stages:
            raise DsbatchError(
                f"This job cannot have {stages} stages: its ZeRO stage or its model allows only one."
            )
        if sizes.micro_batch % (group := profile.job["dsbatch"].get("batch_norm_group") or 1):
            raise DsbatchError(f"The micro-batch must be a multiple of batch_norm_group, {group}.")
        if sizes.micro_batch < profile.least_micro_batch:
            raise DsbatchError(f"BatchNorm needs a micro-batch of {profile.least_micro_batch} or more.")
        plain = self.predict(stages, sizes, effort=effort)
        yield plain
        for passes, sharding in product(profile.passes, profile.shardings):
            stage = sharding.zero_stage
            settings = Settings(
                passes.precision, passes.channels_last, passes.checkpointing, stage, own.fused
            )
            is_allowed = sharding.precision == passes.precision in (own.precision, *precisions)
            # channels_last was measured with the weights as the job's own ZeRO stage lays them out.
            is_known = not passes.channels_last or bool(stage) == bool(own.zero_stage)
            is_useful = (
                stage == own.zero_stage
                or not stage
                or (data_parallel_size > 1 and (stage == 1 or stages == 1))
            )
            stops_graphs = profile.job["dsbatch"].get("cuda_graphs") and (passes.checkpointing or stage == 3)
            if stops_graphs or not (is_allowed and is_known and is_useful):
                continue
            if passes.channels_last and not own.channels_last:
                settings = replace(settings, channels_last=self._channels_last_layers(settings, sizes))
            # The fused update was measured on the layers themselves, and so in fp32 without ZeRO.
            can_fuse = profile.fused_weights and settings.is_plain
            for each in {settings: None, replace(settings, fused=bool(can_fuse) or own.fused): None}:
                if each != own:
                    # If there are too many sets of cuts to prove one best, searching again would gain little.
                    same = self.predict(stages, sizes, each, plain.cuts) if plain.cut_gap else None
                    yield same if same and same.fits else self.predict(stages, sizes, each, effort=effort)

    def _channels_last_layers(self, settings: Settings, sizes: Sizes) -> bool | int:
        """How many leading layers to make channels_last, or True for all.

        channels_last speeds up layers with large images, which come first, and slows layers with large
        weights.
        """
        seconds, profiled = [], self._profile.micro_batches
        for way in (True, False):
            if not (passes := self._profile.passes_of(replace(settings, channels_last=way))):
                return True
            both = np.add(passes.forward_seconds, passes.backward_seconds)
            step = sizes.accumulation * interpolate(profiled, both, sizes.micro_batch)
            if passes.deferred_seconds:
                step += interpolate(profiled, passes.deferred_seconds, sizes.per_rank)
            seconds.append(step)
        losses = np.cumsum(seconds[0] - seconds[1])
        count = int(losses.argmin()) + 1
        return count if count > 1 and losses[-1] - losses.min() > 0.01 * seconds[1].sum() else True


def _is_as_good(simpler: Candidate, candidate: Candidate) -> bool:
    """True if `simpler` has a subset of the candidate's options, and is about as good."""
    return (
        simpler.options.items() < candidate.options.items()
        and simpler.fits >= candidate.fits
        and simpler.samples_per_second >= _WORTH_IT * candidate.samples_per_second
        and simpler.highest_peak_bytes * _WORTH_IT <= candidate.highest_peak_bytes
    )
