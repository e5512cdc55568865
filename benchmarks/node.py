"""The matrix on one node."""

from benchmarks import matrix


def main():
    results = {}
    for ranks in (2, 3, 4, 8):
        largest = matrix.timing.SHAPES if ranks == 2 else ["allreduce"]
        cases = matrix.cases_of(matrix.SIZES, ["float32", "bfloat16"])
        cases += matrix.cases_of([8, 256 * matrix.MIB], ["float32"], largest)
        cases = sorted(set(cases), key=lambda case: ([*matrix.timing.SHAPES].index(case[0]), case))
        ours = ("bpcm", "numpy", "shared")
        results[f"{ranks} ranks"] = found = matrix.measure(ranks, cases, ours)
        if ranks in (2, 8):
            matrix.allreduce_table(f"One node, {ranks} ranks, allreduce", found)
    matrix.summary(results)
    matrix.draw(results, "node")
