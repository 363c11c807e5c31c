"""The ``modegraft`` command."""

from enum import StrEnum
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from modegraft.registry import registry

app = typer.Typer(
    help="Koopman observability and stable modal bottlenecks for PyTorch dynamics models.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


@app.command()
def plugins() -> None:
    """List the installed plugins and what each provides."""
    for plugin in registry().plugins:
        provides = ["adapter"] * plugin.adapts + [f"method {name}" for name in plugin.methods]
        status = f"skipped: {plugin.error}" if plugin.error else ", ".join(provides)
        typer.echo(f"{plugin.name:<12} {plugin.source:<30} {status}")


@app.command()
def demo(
    out: Annotated[Path, typer.Option(help="The folder for the report.")] = Path("modegraft-demo"),
    seed: Annotated[int, typer.Option(min=0, help="Seeds the data and the weights.")] = 0,
    effort: Annotated[float, typer.Option(min=0, max=100, help="Below 1, a smoke test.")] = 1.0,
) -> None:
    """Train a neural ODE and an FNO, with and without modegraft, and write an HTML report."""
    if missing := [host for host in ("torchdyn", "neuralop") if find_spec(host) is None]:
        _fail(
            f"The demo needs {' and '.join(missing)}. "
            'Install the "all" extra, or run: pip install torchdyn neuraloperator'
        )
    _make_folder(out)
    from modegraft.experiments.demo import run_demo

    comparisons, report = run_demo(out, seed, effort)
    for comparison in comparisons:
        typer.echo(f"\n{comparison.title}: relative error on held-out data")
        typer.echo(comparison.table().to_string(float_format="{:.3f}".format))
    typer.echo(f"\nReport: {report}")


class Experiment(StrEnum):
    TORUS = "torus"
    BEAM = "beam"


@app.command()
def reproduce(
    experiment: Experiment,
    out: Annotated[Path | None, typer.Option(help="By default modegraft-EXPERIMENT.")] = None,
    seeds: Annotated[int | None, typer.Option(min=1, help="By default 10 or 5.")] = None,
    effort: Annotated[float, typer.Option(min=0, max=100, help="Below 1, a smoke test.")] = 1.0,
) -> None:
    """Run the reference experiment of the regularizer (torus) or of the bottleneck (beam)."""
    out = out or Path(f"modegraft-{experiment}")
    _make_folder(out)
    module = import_module(f"modegraft.experiments.{experiment}")
    typer.echo(module.reproduce(out, seeds or (10 if experiment == "torus" else 5), effort))
    typer.echo(f"\nReport: {out / 'report.html'}")


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        _fail(f"--out {folder} cannot be used as a folder: {error.strerror}.")


def _fail(message: str) -> NoReturn:
    typer.echo(message, err=True)
    raise typer.Exit(1)
