"""Prints results as Markdown tables, and draws them."""

from testbed.ranks import ROOT


def slowest(times_by_rank):
    return [max(times) for times in zip(*times_by_rank, strict=True)]


def best(runs):
    """At each size, of several runs."""
    return [min(times) for times in zip(*map(slowest, runs), strict=True)]


def duration(seconds):
    scale, unit = next(
        (s, u) for s, u in ((1, "s"), (1e3, "ms"), (1e6, "µs")) if seconds * s >= 0.9995 or s == 1e6
    )
    return f"{seconds * scale:.3g} {unit}"


def size(nbytes):
    unit = max((nbytes.bit_length() - 1) // 10, 0)
    return f"{nbytes / 1024**unit:.4g} {('B', 'KiB', 'MiB', 'GiB')[unit]}"


def heading(*cells):
    print()
    row(*cells)
    print("|---" * len(cells) + "|")


def row(*cells):
    print(
        "|", " | ".join(duration(c) if isinstance(c, float) else c for c in cells), "|", flush=True
    )


def plot(x_label, y_label, rows=1, columns=1):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3 + 3.2 * columns, 1 + 2.8 * rows), layout="constrained")
    figure.supxlabel(x_label)
    figure.supylabel(y_label)
    return figure, figure.subplots(rows, columns, sharex=True, sharey=True)


def save(figure, name):
    (ROOT / "docs/plots").mkdir(exist_ok=True)
    figure.savefig(ROOT / f"docs/plots/{name}.png", dpi=90)
