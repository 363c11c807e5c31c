"""The closed-loop benchmark's tables and its figure, from ``{system: {method: runs}}``."""

import numpy as np
from closed_loop_baselines import HOSTS

VALID = 0.3


def spread(values):
    return f"{np.median(values):.2g} [{min(values):.2g}, {max(values):.2g}]"


def table(title, header, rows):
    print(f"\n{title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |")


def curves(runs):
    return np.array([run["errors"] for run in runs])


def accuracy(results, horizons):
    late, steps = [], []
    for name, methods in results.items():
        if name == "kuramoto":
            continue
        horizon, errors = horizons[name], {method: curves(runs) for method, runs in methods.items()}
        if errors["modegraft"].shape[1] >= 10 * horizon:
            means = {m: e[:, 5 * horizon - 1 : 10 * horizon].mean(1) for m, e in errors.items()}
            ratio = np.median(means["modegraft"]) / min(np.median(means[m]) for m in HOSTS)
            late.append([name, *map(spread, means.values()), f"{ratio:.2g}"])
        ours = np.median(errors["modegraft"], axis=0)
        best = np.min([np.median(errors[m], axis=0) for m in HOSTS], axis=0)
        pairs = [f"{spread(errors['modegraft'][:, k])} / {best[k]:.2g}" for k in (0, horizon - 1)]
        forms = ", ".join(sorted({run["form"] for run in methods["modegraft"]}))
        seconds = [
            np.median([run["seconds"] for run in methods[m]]) for m in ("modegraft", HOSTS[1])
        ]
        worst = f"{(ours / best).max():.2g} at step {(ours / best).argmax() + 1}"
        steps.append([name, forms, "{:.0f} / {:.0f}".format(*seconds), *pairs, worst])
    table(
        "From 5 to 10 training horizons", ["System", *next(iter(results.values())), "Ratio"], late
    )
    header = ["System", "Form", "Seconds", "Step 1", "Training horizon", "Worst ratio"]
    table("At every step: modegraft / the best baseline there", header, steps)


def large_starts(results):
    def described(run):
        peak, last = run["large"]["peak"], run["large"]["last"]
        return "blows up" if peak > 1e6 else f"{peak:.2g}, {last:.2g}"

    rows = []
    for name, methods in results.items():
        worst = max(
            methods["modegraft"], key=lambda run: (run["large"]["peak"], run["large"]["last"])
        )
        within = all(run["large"]["peak"] <= run["large"]["bound"] for run in methods["modegraft"])
        bound = f"{worst['large']['bound']:.3g}{'' if within else ' EXCEEDED'}"
        rows.append([name, described(worst), bound, *(described(methods[m][0]) for m in HOSTS)])
    header = ["System", "modegraft", "Its bound", *HOSTS]
    table("From a large start: the greatest and the last norm, over the first", header, rows)


def chaos(methods, step):
    rows = [
        [
            method,
            spread(step * (curves(runs) < VALID).cumprod(1).sum(1)),
            spread(np.nan_to_num([run["spectrum"] for run in runs], nan=np.inf)),
        ]
        for method, runs in methods.items()
    ]
    table("Kuramoto-Sivashinsky", ["Model", "Valid time", "Error of the spectrum"], rows)


def figure(results, horizons, path):
    from matplotlib.figure import Figure

    names = [name for name in results if name != "kuramoto"]
    page = Figure(figsize=(10, 5.6), layout="constrained")
    for name, axes in zip(names, page.subplots(2, 3).flat, strict=False):
        for (method, runs), colour in zip(
            results[name].items(), ["C0", "C1", "C3", "C4", "C7"], strict=False
        ):
            errors = curves(runs)
            steps = np.arange(1, errors.shape[1] + 1)
            axes.loglog(
                steps, np.median(errors, 0), colour, label=method, lw=1.2 + (colour == "C0")
            )
            axes.fill_between(steps, errors.min(0), errors.max(0), color=colour, alpha=0.12, lw=0)
        axes.axvline(horizons[name], color="k", ls=":", lw=1, label="training horizon")
        axes.set(title=name.replace("_", " "), ylim=(None, 3))
    page.supxlabel("Steps ahead")
    page.supylabel("Relative error")
    page.legend(
        *axes.get_legend_handles_labels(), loc="outside upper center", ncols=6, frameon=False
    )
    page.savefig(path, dpi=100)
