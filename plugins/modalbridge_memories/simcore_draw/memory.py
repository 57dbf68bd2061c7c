"""SimCore (Gregor et al., NeurIPS 2019), with a small DRAW as its generative model."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence

import modalbridge as mb

from ..prediction import reduce_mean
from ..predictive import Predictive
from . import SimCoreDRAWConfig

LOG_VARIANCE_RANGE = -10, 10
GECO_DECAY, GECO_RANGE = 0.99, (1e-6, 1e9)


def to_normal(output: Tensor) -> Normal:
    """Convert `output`, [..., 2 * latent] of means and log-variances, to a Normal."""
    mean, log_variance = output.float().chunk(2, dim=-1)
    return Normal(mean, (log_variance.clamp(*LOG_VARIANCE_RANGE) / 2).exp(), validate_args=False)


def compute_total_kl(steps: list[tuple[Normal, Normal]]) -> Tensor:
    """Compute sum_r KL(q_r || p_r) over the (q_r, p_r) in `steps`. Returns [batch], in nats."""
    return torch.stack([kl_divergence(q, p).sum(dim=-1) for q, p in steps]).sum(dim=0)


class GECO(nn.Module):
    """A Lagrange multiplier that constrains the reconstruction error to `kappa`."""

    def __init__(self, kappa: float, step_size: float) -> None:
        super().__init__()
        self.kappa, self.step_size = kappa, step_size
        self.multiplier: Tensor = nn.Buffer(torch.ones(()))
        self.excess: Tensor = nn.Buffer(torch.full((), torch.nan))

    def forward(self, error: Tensor) -> Tensor:
        """Return multiplier * (error - kappa), and in training mode update the multiplier.

        multiplier *= exp(step_size * moving average of (error - kappa))
        """
        excess = error - self.kappa
        loss = self.multiplier * excess
        if self.training:
            new = excess.detach()
            self.excess = torch.where(self.excess.isnan(), new, new.lerp(self.excess, GECO_DECAY))
            factor = (self.step_size * self.excess).exp()
            self.multiplier = (self.multiplier * factor).clamp(*GECO_RANGE)
        return loss


class SimCoreDRAW(Predictive):
    """A memory that generates future observations from predicted beliefs with DRAW.

    For r = 1..R, from d_0 = linear(B_{t,k}) and e_0 = c_0 = 0, with x = O_{t+k}:

        p_r = Gauss(d_{r-1});  e_r = Enc(e_{r-1}, [x, x - expected(c_{r-1}), d_{r-1}])
        z_r ~ q_r = Gauss(e_r);  d_r = Dec(d_{r-1}, [z_r, B_{t,k}]);  c_r = c_{r-1} + write(d_r)
        L = mean_{t,k} rec(c_R, x) + sum_r KL(q_r || p_r)

    Each modality has a separate canvas c, read trunk and write decoder.
    """

    config: SimCoreDRAWConfig

    def __init__(
        self, config: SimCoreDRAWConfig, inputs: mb.Inputs, actions: mb.ActionSpec
    ) -> None:
        super().__init__(config, inputs, actions)
        size, latent = config.draw_size, config.latent_dim
        trunks = {name: modality.trunk() for name, modality in inputs.modalities.items()}
        self.read = mb.Named({name: trunk for name, (trunk, _) in trunks.items()})
        self.write = mb.Named({m: inputs.modalities[m].decoder(size) for m in trunks})
        self.begin = nn.Linear(config.size, size)
        self.encoder = nn.GRUCell(2 * sum(width for _, width in trunks.values()) + size, size)
        self.decoder = nn.GRUCell(latent + config.size, size)
        self.prior, self.posterior = nn.Linear(size, 2 * latent), nn.Linear(size, 2 * latent)
        self.geco = GECO(config.kappa, config.geco_rate) if config.kappa else None

    def losses(self, history: mb.History, states: Tensor) -> dict[str, Tensor]:
        """Compute the reconstruction and KL losses from `history` and its recurrent `states`."""
        beliefs, indices = self.predict_beliefs(history, states)
        if not len(indices):
            return dict.fromkeys(["reconstruction", "kl"], reduce_mean(beliefs))
        frames = {name: x.flatten(0, 1)[indices] for name, x in history.frames.items()}
        terms = self.compute_elbo(frames, beliefs)
        return {name: self.config.weight * term for name, term in terms.items()}

    def compute_elbo(self, frames: Mapping[str, Tensor], beliefs: Tensor) -> dict[str, Tensor]:
        """Compute the negative ELBO's terms for `frames`, given `beliefs`, [pairs, size]."""
        modalities, names = self.inputs.modalities, self.read.names
        targets = {name: modalities[name].scale(frames[name]) for name in names}
        features = [self.read[name](targets[name]).float() for name in names]
        decoded = self.begin(beliefs).float()
        encoded, steps = torch.zeros_like(decoded), []
        canvases: dict[str, Tensor] = {}
        for _ in range(self.config.draws):
            # The first step has no canvas, so its residual is the target itself.
            residuals = [self._encode_residual(m, targets[m], canvases[m]) for m in canvases]
            inputs = torch.cat([*features, *(residuals or features), decoded], dim=1)
            encoded = self.encoder(inputs, encoded).float()
            steps.append((to_normal(self.posterior(encoded)), to_normal(self.prior(decoded))))
            inputs = torch.cat([steps[-1][0].rsample(), beliefs], dim=1)
            decoded = self.decoder(inputs, decoded).float()
            canvases = {m: canvases.get(m, 0) + self.write[m](decoded).float() for m in names}
        errors = [modalities[name].error(canvases[name], frames[name]).mean() for name in names]
        error = torch.stack(errors).sum()
        if self.geco:
            error = self.geco(error / sum(x[0].numel() for x in frames.values()))
        return {"reconstruction": error, "kl": compute_total_kl(steps).mean()}

    def _encode_residual(self, name: str, target: Tensor, canvas: Tensor) -> Tensor:
        modality = self.inputs.modalities[name]
        difference = target - modality.scale(modality.expected(canvas.detach()))
        features: Tensor = self.read[name](difference.nan_to_num())
        return features.float()
