"""Which forms must be kept in planes, and for how long."""

from . import record
from .forms import Form, Terms
from .trace import TracedStage


def liveness(stages: list[TracedStage]) -> tuple[list[list[Form]], dict[Form, int]]:
    """The forms that each stage must store, and the last stage that reads each of them."""
    stored: list[list[Form]] = [[] for _ in stages]
    last_read: dict[Form, int] = {}
    readers: dict[Form, list[Terms]] = {}
    for index in reversed(range(len(stages))):
        for copy, original, factor in _take_copies(stored[index]):
            _substitute(copy, original, factor, readers[copy])
            last_read[original] = max(last_read[original], last_read[copy])
        for terms in (stages[index].dest, *(form.terms for form in stored[index])):
            for operand in terms:
                if isinstance(operand, Form):
                    if operand not in last_read:
                        last_read[operand] = index
                        stored[operand.stage].append(operand)
                    readers.setdefault(operand, []).append(terms)
    return stored, last_read


def _take_copies(forms: list[Form]) -> list[tuple[Form, Form, float]]:
    """Remove each form that is a multiple of another, apart from its share of the target.

    The input of a converted or tilted network is such a copy of the state.
    """
    if len(forms) < 2:
        return []
    own = {f: {k: w for k, w in f.terms.items() if k != record.ON_TARGET} for f in forms}
    copies = []
    kept: list[Form] = []
    # The larger is kept, so that no rounding error is multiplied.
    for form in sorted(forms, key=lambda f: -max(map(abs, own[f].values()), default=0)):
        for original in kept:
            if (factor := _ratio(own[form], own[original])) is not None:
                copies.append((form, original, factor))
                forms.remove(form)
                break
        else:
            kept.append(form)
    return copies


def _ratio(terms: Terms, others: Terms) -> float | None:
    if terms.keys() != others.keys() or not all(others.values()):
        return None
    first, *rest = [weight / others[operand] for operand, weight in terms.items()] or [0.0]
    return first if all(abs(ratio - first) <= 1e-14 * abs(first) for ratio in rest) else None


def _substitute(copy: Form, original: Form, factor: float, readers: list[Terms]) -> None:
    target = record.ON_TARGET
    surplus = copy.terms.get(target, 0.0) - factor * original.terms.get(target, 0.0)
    for terms in readers:
        if (weight := terms.pop(copy, None)) is not None:
            terms[original] = terms.get(original, 0.0) + weight * factor
            if surplus:
                terms[target] = terms.get(target, 0.0) + weight * surplus
