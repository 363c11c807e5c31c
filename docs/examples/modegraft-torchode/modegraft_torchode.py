"""Both of modegraft's methods for the solvers of torchode."""

import modegraft as mg
from modegraft.adapter import comes_from
from modegraft.plain import PlainAdapter


class SolverAdapter(PlainAdapter):
    """Reads each solution. The base class wraps a model that solves from a frame to the next."""

    def watch(self, tap):
        def solved(args, kwargs, solution):
            problem = args[0] if args else kwargs["problem"]
            physical = not problem.y0.requires_grad
            # Each row has its own times, and a row that failed has states that were never set.
            clocks, groups = solution.ts.detach().unique(dim=0, return_inverse=True)
            for index, times in enumerate(clocks):
                states = solution.ys[(groups == index) & (solution.status == 0)]
                tap.emit(mg.Latents(states, times, physical=physical, solved=True))

        tap.after_method(self.host, "solve", solved)


@mg.hookimpl
def modegraft_adapter(model, options):
    if not comes_from(model, "torchode"):
        return None
    from torchode import AutoDiffAdjoint

    return SolverAdapter(model, options) if isinstance(model, AutoDiffAdjoint) else None
