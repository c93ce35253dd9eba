"""Plot the accuracy of the presets against their CPU time.

python -m benchmarks.presets OUTPUT_FILE NAME:SECONDS:AUC...
"""

import sys

from matplotlib.figure import Figure


def main(output_path: str, *measurements: str) -> None:
    names, seconds, aucs = zip(*(measurement.split(":") for measurement in measurements), strict=True)
    figure = Figure(figsize=(5.5, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.plot(list(map(float, seconds)), list(map(float, aucs)), "o-")
    for name, x, y in zip(names, seconds, aucs, strict=True):
        axes.annotate(name, (float(x), float(y)), (6, -12), textcoords="offset points")
    axes.margins(0.2)
    axes.set(xlabel="core-seconds per pair", ylabel="pose AUC@5", xlim=(0, None))
    axes.grid(alpha=0.3)
    figure.savefig(output_path)


if __name__ == "__main__":
    main(*sys.argv[1:])
