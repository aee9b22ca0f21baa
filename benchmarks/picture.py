"""Draw the ratios in docs/benchmarks.md as docs/benchmarks.png. Run `python -m benchmarks.picture`."""

import re
import statistics
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"


def ratios(page):
    """The last column of each table that has ratios, by its heading."""
    sections = re.findall(r"^### (.*)\n((?:(?!^#).*\n)*)", page, re.MULTILINE)
    found = {
        title: re.findall(r"\| ([\d.,]+) \|$", text, re.MULTILINE) for title, text in sections if "ratio |" in text
    }
    numbers = {title: [float(cell.replace(",", "")) for cell in cells] for title, cells in found.items()}
    return {title.split(":")[0]: [v for v in values if v] for title, values in numbers.items() if any(values)}


def main():
    tables = ratios((DOCS / "benchmarks.md").read_text(encoding="utf-8"))
    figure, ax = plt.subplots(figsize=(9, 0.3 * len(tables) + 1), layout="constrained")
    for row, values in enumerate(tables.values()):
        ax.plot(values, [row] * len(values), "o", color="C0", alpha=0.45, markersize=5)
        ax.plot(statistics.geometric_mean(values), row, "|", color="black", markersize=13, markeredgewidth=2)
    ax.axvline(1, color="0.5", linewidth=1)
    ax.set(xscale="log", yticks=range(len(tables)), yticklabels=list(tables), ylim=(len(tables) - 0.4, -0.6))
    ax.set_xlabel("times as fast as the peer (dots: problems; bars: geometric means)")
    ax.xaxis.set_major_formatter("{x:g}")
    figure.savefig(DOCS / "benchmarks.png", dpi=110)


if __name__ == "__main__":
    main()
