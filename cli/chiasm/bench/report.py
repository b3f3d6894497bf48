"""The results of benchmark runs, as JSON, as a Markdown table of medians, and as a plot."""

import math
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from matplotlib.figure import Figure
from pydantic import BaseModel, ValidationError

from chiasm_core.errors import SetupError


class Sample(BaseModel):
    """One metric's value in one trial. Token counts are summed over the requests that it measures."""

    workload: str
    row: str
    unit: str
    more_is_better: bool
    target: str
    repeat: int
    value: float | None = None
    error: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None


class Run(BaseModel):
    started: str
    version: str
    seed: int
    salt: str
    targets: list[str]
    samples: list[Sample] = []


class Results(BaseModel):
    runs: list[Run]

    @property
    def targets(self) -> list[str]:
        return list(dict.fromkeys(target for run in self.runs for target in run.targets))


def merge(paths: list[str]) -> Results:
    """Combine JSON results files. A run that appears in several counts once."""
    runs: dict[str, Run] = {}
    for path in paths:
        try:
            runs |= {run.salt: run for run in Results.model_validate_json(Path(path).read_bytes()).runs}
        except OSError as error:
            raise SetupError(f"--merge: cannot read {path}: {error.strerror}.") from None
        except ValidationError:
            raise SetupError(f"--merge: {path} is not JSON that `chiasm bench` wrote.") from None
    return Results(runs=list(runs.values()))


@dataclass
class TableLine:
    title: str
    unit: str
    more_is_better: bool
    samples: list[tuple[Run, Sample]] = field(default_factory=list)

    def values(self, target: str) -> list[float]:
        return [s.value for _, s in self.samples if s.target == target and s.value is not None]

    def errors(self, target: str) -> list[str]:
        return [s.error for _, s in self.samples if s.target == target and s.error]

    def ratio(self, targets: list[str]) -> float | None:
        """The first target's speedup over the best of the others, by their medians."""
        own, others = self.values(targets[0]), [median(v) for t in targets[1:] if (v := self.values(t))]
        if not own or not others or self.errors(targets[0]):
            return None
        above, below = (median(own), max(others)) if self.more_is_better else (min(others), median(own))
        return above / below if below > 0 and above >= 0 else None

    def mismatch(self, targets: list[str], target: str) -> str | None:
        """Describe how a target's token counts differ from the first successful target's, if they do."""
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


def table_lines(results: Results) -> list[TableLine]:
    lines: dict[str, TableLine] = {}
    for run in results.runs:
        for s in run.samples:
            lines.setdefault(s.row, TableLine(s.row, s.unit, s.more_is_better)).samples.append((run, s))
    return list(lines.values())


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def cell(line: TableLine, target: str) -> str:
    values, words = line.values(target), []
    if values:
        spread = f"{number(min(values))} to {number(max(values))}, " if len(values) > 1 else ""
        words.append(f"{number(median(values))} ({spread}n={len(values)})")
    if line.errors(target):
        words.append("failed")
    return ", ".join(words) or "not run"


def table(results: Results) -> str:
    targets, notes = results.targets, []
    compared = len(targets) > 1
    head = ["Work", "Unit", *targets] + [f"{targets[0]} against the best other"] * compared
    rows = [head, ["---"] * len(head)]
    for line in table_lines(results):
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


def plot(results: Results, path: Path) -> None:
    """Save a panel for each line of the table, with a bar for each target."""
    lines, targets = table_lines(results), results.targets
    columns = min(3, len(lines))
    rows = math.ceil(len(lines) / columns)
    figure = Figure((4.6 * columns, (1.1 + 0.3 * len(targets)) * rows), layout="constrained")
    for index, line in enumerate(lines, 1):
        axes = figure.add_subplot(rows, columns, index)
        for y, target in enumerate(targets):
            values, words = line.values(target), []
            if values:
                middle = median(values)
                axes.barh(y, middle, color=f"C{y}", xerr=[[middle - min(values)], [max(values) - middle]])
                words.append(number(middle) + " †" * bool(line.mismatch(targets, target)))
            words += ["failed"] * bool(line.errors(target))
            axes.text(max([0, *values]), y, f" {', '.join(words) or 'not run'}", va="center")
        axes.set_yticks(range(len(targets)), targets)
        axes.set_ylim(len(targets) - 0.5, -0.5)
        axes.margins(x=0.25)
        axes.set_title(textwrap.fill(line.title, 48), fontsize=10, loc="left")
        axes.set_xlabel(f"{line.unit}, {'more' if line.more_is_better else 'less'} is better")
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)
