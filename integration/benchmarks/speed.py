"""Every feature's time beside its peers, on the same threads, and how it scales.

    python integration/benchmarks/speed.py [fit] [forecast] [regularizer] [edmd] [command] [scale]
    python integration/benchmarks/speed.py gpu

Each part's rows are cached in .benchmarks/speed-PART.json. Delete that file to measure anew.
"""

import json
import os
import sys
from importlib import import_module
from pathlib import Path

CACHE = Path(__file__).parents[2] / ".benchmarks"
PARTS = "fit", "forecast", "regularizer", "edmd", "command", "scale"


def cached(name, work):
    if not (path := CACHE / f"speed-{name}.json").exists():
        CACHE.mkdir(exist_ok=True)
        path.write_text(json.dumps(list(work())))
    return json.loads(path.read_text())


def ratio(row):
    ours, theirs, target = row["ours"], row["theirs"], row["target"]
    if target.endswith("s more"):
        return f"{ours - theirs:.2f} s more"
    return (
        f"{ours / theirs:.2f}x the time"
        if target.startswith("at most")
        else f"{theirs / ours:.1f}x faster"
    )


def main(parts):
    from closed_loop_report import table

    for part in parts:
        module = import_module(f"speed_{part}")
        rows = cached(part, module.rows)
        if part == "scale":
            lines = [
                [
                    r["case"],
                    f"{r['seconds']:.2f}",
                    f"{r['MB']:.0f}",
                    r.get("form", ""),
                    r.get("error", ""),
                ]
                for r in rows
            ]
            table(part, ["Case", "Seconds", "MB", "Form", "Error"], lines)
            continue
        lines = [
            [r["work"], r["size"], r["peer"], f"{1e3 * r['ours']:.3g}", ratio(r), r["target"]]
            for r in rows
        ]
        table(part, ["Work", "Size", "Beside", "Our ms", "Ratio", "Target"], lines)
        if part == "regularizer":
            print("\nResident MB at steps 1,000 and 10,000:", cached("memory", module.memory))


if __name__ == "__main__":
    # NumPy's and torch's pools both read this, so peers get the same one thread.
    os.environ["OMP_NUM_THREADS"] = "1"
    if set(sys.argv[1:]) - set(PARTS) and sys.argv[1:] != ["gpu"]:
        sys.exit(__doc__)
    main(sys.argv[1:] or PARTS)
