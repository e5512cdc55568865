"""Prints results as Markdown tables."""


def slowest(times_by_rank):
    return [max(times) for times in zip(*times_by_rank, strict=True)]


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
