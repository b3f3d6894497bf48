"""The table as a picture: a panel for each line, a bar for each target."""

import math
import textwrap
from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

from chiasm.bench.report import lines_of, number, targets_of
from chiasm.bench.results import Results


def plot(results: Results, path: Path) -> None:
    lines, targets = lines_of(results), targets_of(results)
    columns = min(3, len(lines))
    rows = math.ceil(len(lines) / columns)
    figure = Figure((4.6 * columns, (1.1 + 0.3 * len(targets)) * rows), layout="constrained")
    for place, line in enumerate(lines, 1):
        axes = figure.add_subplot(rows, columns, place)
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
