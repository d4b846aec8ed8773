"""Whether the best trial's gain over the user's own settings, trial 0, held when both were run again."""

from collections.abc import Sequence

from dsbatch.records.candidates import Candidate


def gain_of(best: Candidate, runs: Sequence[Candidate]) -> float | None:
    """The gain over trial 0 in `runs`, as a ratio. Above 1 is better, even for a minimized metric."""
    scores = {each.trial: each.score for each in runs}
    own, new = scores.get(0), scores.get(best.trial)
    if not own or not new or (own < 0) != (new < 0):
        return None
    return new / own if own > 0 else own / new


def is_confirmed(best: Candidate, reruns: Sequence[Candidate]) -> bool | None:
    """None if the best trial has not been run again."""
    again = {each.trial: each for each in reruns}
    if best.trial not in again:
        return None
    own, new = again[0].score if 0 in again else None, again[best.trial].score
    return new is not None and (own is None or new > own)


def own_if_usable(trials: Sequence[Candidate]) -> Candidate | None:
    """What a study falls back on, if a gain is not confirmed."""
    return next((each for each in trials if each.trial == 0 and each.fits), None)
