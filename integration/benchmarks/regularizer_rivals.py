"""VICReg and VAMP-2 as methods for a graft, so that they see the same latent states."""

import torch


def vicreg(latents):
    """The variance and covariance terms, equally weighted. The task's loss is the invariance."""
    covariance = latents.vectors(latents.states).flatten(0, 1).T.cov()
    variance = covariance.diagonal()
    crossed = covariance.square().sum() - variance.square().sum()
    return (1 - (variance + 1e-4).sqrt()).relu().mean() + crossed / len(variance)


def vamp2(latents):
    """Minus the sum of the squared canonical correlations between successive states."""
    states = latents.states
    if states.shape[1] == 1:
        states = torch.stack([states[:, 0], latents.transition(states[:, 0])], dim=1)
    states = latents.vectors(states).double()
    width = states.shape[2]
    joint = torch.cat([states[:, :-1], states[:, 1:]], dim=2).flatten(0, 1).T.cov()
    joint = joint + 1e-6 * torch.eye(2 * width)
    forward = torch.linalg.solve(joint[:width, :width], joint[:width, width:])
    backward = torch.linalg.solve(joint[width:, width:], joint[width:, :width])
    return -(forward @ backward).trace().float()


class Rival:
    """A term with a weight that is constant, or falls to 0 a third of the way through."""

    def __init__(self, term, total_steps, weight, decays):
        self.term, self.weight, self.steps = term, weight, -1
        self.horizon = total_steps / 3 if decays else float("inf")

    def update(self, passes):
        self.steps += 1

    def loss(self, passes):
        weight = self.weight * (1 - self.steps / self.horizon)
        return weight * self.term(passes[0]) if weight > 0 else torch.zeros(())


RIVALS = {"VICReg": vicreg, "VAMP-2": vamp2}
