"""Samples as a table of medians."""

from dataclasses import dataclass, field
from statistics import median

from chiasm.bench.results import Results, Run, Sample


@dataclass
class Line:
    title: str
    unit: str
    more_is_better: bool
    samples: list[tuple[Run, Sample]] = field(default_factory=list)

    def values(self, target: str) -> list[float]:
        return [s.value for _, s in self.samples if s.target == target and s.value is not None]

    def errors(self, target: str) -> list[str]:
        return [s.error for _, s in self.samples if s.target == target and s.error]

    def ratio(self, targets: list[str]) -> float | None:
        """Above 1 when the first target beats the best of the others."""
        own, others = self.values(targets[0]), [median(v) for t in targets[1:] if (v := self.values(t))]
        if not own or not others or self.errors(targets[0]):
            return None
        above, below = (median(own), max(others)) if self.more_is_better else (min(others), median(own))
        return above / below if below > 0 and above >= 0 else None

    def mismatch(self, targets: list[str], target: str) -> str | None:
        """How a target's token counts differ from those of the first target that has any."""
        counted = [(run, sample) for run, sample in self.samples if sample.value is not None]
        first = min((sample.target for _, sample in counted), key=targets.index, default=None)
        theirs = [(run, sample) for run, sample in counted if sample.target == first]
        for run, own in counted:
            if own.target != target:
                continue
            if own.prompt_tokens is None:
                return "reports no token counts"
            alike = [(r, s) for r, s in theirs if (r.seed, s.repeat) == (run.seed, own.repeat)] or theirs
            other = next((s for r, s in alike if r is run), alike[0][1])
            if other.prompt_tokens is not None and tokens(own) != tokens(other):
                return f"counted {tokens(own)} tokens (prompt + answer) where {first} counted {tokens(other)}"
        return None


def tokens(sample: Sample) -> str:
    return f"{sample.prompt_tokens:,} + {sample.completion_tokens:,}"


def targets_of(results: Results) -> list[str]:
    return list(dict.fromkeys(target for run in results.runs for target in run.targets))


def lines_of(results: Results) -> list[Line]:
    lines: dict[str, Line] = {}
    for run in results.runs:
        for s in run.samples:
            lines.setdefault(s.row, Line(s.row, s.unit, s.more_is_better)).samples.append((run, s))
    return list(lines.values())


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def cell(line: Line, target: str) -> str:
    values, words = line.values(target), []
    if values:
        spread = f"{number(min(values))} to {number(max(values))}, " if len(values) > 1 else ""
        words.append(f"{number(median(values))} ({spread}n={len(values)})")
    if line.errors(target):
        words.append("failed")
    return ", ".join(words) or "not run"


def table(results: Results) -> str:
    targets, notes = targets_of(results), []
    compared = len(targets) > 1
    head = ["Work", "Unit", *targets] + [f"{targets[0]} against the best other"] * compared
    rows = [head, ["---"] * len(head)]
    for line in lines_of(results):
        cells, unequal = [], False
        for target in targets:
            mismatch = line.mismatch(targets, target)
            unequal = unequal or bool(mismatch)
            cells.append(cell(line, target) + " †" * bool(mismatch))
            notes += [f"- † {line.title}: {target} {mismatch}."] * bool(mismatch)
            notes += [f"- {line.title}: {target} failed: {error}" for error in line.errors(target)[:1]]
        ratio = line.ratio(targets)
        verdict = "none" if ratio is None else f"{ratio:.2f}x" + " †" * unequal
        rows.append([line.title, line.unit, *cells] + [verdict] * compared)
    legend = "Median (least to greatest, trials)." + " A ratio above 1 favours the first target." * compared
    text = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return "\n\n".join(filter(None, [text, legend, "\n".join(notes)])) + "\n"
