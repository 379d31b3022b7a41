"""`fit` on dense data of every shape."""

from typing import NamedTuple

from anypca import PCA

from . import data, peers
from .measure import best_seconds


class Result(NamedTuple):
    seconds: float
    error: float | None
    extra_bytes: int | None


class Comparison(NamedTuple):
    case: data.Case
    place: str
    results: dict  # a Result, or the reason for none, by name
    route: str
    route_ratio: float  # the chosen route's time over the best route's
    synchronisations: int | None
    misses: list
    missed_goal: float | None

    @property
    def missed(self):
        return bool(self.misses)

    @property
    def speedup(self):
        return self.results[peers.REFERENCE].seconds / self.results[peers.OURS].seconds


def compare(case, places):
    host_data = case.data()
    truth = data.true_variances(host_data)
    for place in places:
        with place.settings():
            X = place.put(host_data)
            found = _compare_on(place, case, X, truth, host_data.nbytes)
        yield found


def _compare_on(place, case, X, truth, size):
    results = peers.entries(case, X, place)
    calls = {name: call for name, call in results.items() if callable(call)}
    route = PCA(case.k).fit(X).solver_
    others = {name: call for name, call in peers.routes(case, X).items() if name != route}
    repeats = min(max(3_000_000 // (case.n * case.d), 1), 40)
    seconds = best_seconds(calls | others, place, repeats)

    for name, call in calls.items():
        answers = []
        extra = place.extra_bytes(lambda call=call, to=answers: to.append(call()))
        variances = answers[0] if answers else call()
        error = None if variances is None else data.error(place.get(variances), truth)
        results[name] = Result(seconds[name], error, extra)

    ours = results[peers.OURS]
    ratio = ours.seconds / min(seconds[name] for name in [peers.OURS, *others])
    speedup = seconds[peers.REFERENCE] / ours.seconds
    floor = case.gpu_floor if place.on_gpu else None
    floor = case.floor if place.name == "numpy" else floor
    is_short, is_goal = speedup < (floor or 0), isinstance(floor, data.Goal)
    missed_goal = floor if is_short and is_goal else None
    checks = {
        f"{speedup:.2f}× is under the floor of {floor}×": is_short and not is_goal,
        f"the route takes {ratio:.2f}× the best one's time": ratio > 1.25,
        "extra memory is over a tenth of X": case.lean
        and place.name == "numpy"
        and (ours.extra_bytes or 0) > size / 10,
        "the error is over the bound": ours.error > (1e-4 if case.dtype == "float32" else 2e-9),
    }
    if place.on_gpu:
        limit = seconds[peers.LIMIT] + seconds[peers.EIGH]
        over = ours.seconds / limit
        checks[f"it takes {over:.2f}× the bare product and eigh"] = over > 1.3
    misses = [text for text, missed in checks.items() if missed]
    synchronisations = place.synchronisations(calls[peers.OURS]) if place.counts_waits else None
    return Comparison(
        case, place.name, results, route, ratio, synchronisations, misses, missed_goal
    )
