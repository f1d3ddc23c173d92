"""The baseline: a standard, tuned mixture density network in PyTorch.

Standardised data, 2 x 64 ReLU units, 5 kernels (von Mises for angles), fused Adam at 2e-3,
gradients clipped at 5, and early stopping on 15% of the rows.
"""

import copy
import math

import numpy as np
import torch

from mdnreg.distributions import Mixture

N_KERNELS = 5


class TorchMDN:
    """An equally weighted ensemble of `n_networks` networks."""

    def __init__(self, period=None, feature_period=None, n_networks=1, seed=0):
        self.period, self.feature_period = period, feature_period
        self.n_networks, self.seed = n_networks, seed

    def fit(self, X, y):
        features = self._encode_angles(X)
        self.x_mean, self.x_scale = features.mean(0), features.std(0)
        self.x_scale[self.x_scale < 1e-12] = 1
        if self.period:
            self.y_mean, self.y_scale = 0, self.period / (2 * math.pi)
        else:
            self.y_mean, self.y_scale = y.mean(), y.std()
        inputs, targets = self._make_input_tensor(X), self._make_target_tensor(y)
        seeds = range(self.seed * self.n_networks, (self.seed + 1) * self.n_networks)
        self.networks = [self._train_network(inputs, targets, seed) for seed in seeds]
        return self

    @torch.inference_mode()
    def log_density(self, X, y):
        inputs, targets = self._make_input_tensor(X), self._make_target_tensor(y)
        log_densities = torch.stack(
            [self._compute_log_density(network(inputs), targets) for network in self.networks]
        )
        return log_densities.logsumexp(0).double().numpy() - math.log(
            self.n_networks * self.y_scale
        )

    @torch.inference_mode()
    def predict_kernels(self, X):
        """Return the weights, means and scales of all networks' kernels, in the target's units."""
        outputs = [
            self._decode_outputs(network(self._make_input_tensor(X))) for network in self.networks
        ]
        log_weights, means, log_scales = (
            torch.cat(tensors, 1).double().numpy() for tensors in zip(*outputs, strict=True)
        )
        weights = np.exp(log_weights)
        weights /= weights.sum(1, keepdims=True)
        return weights, means * self.y_scale + self.y_mean, np.exp(log_scales) * self.y_scale

    def predict_distribution(self, X):
        return Mixture(*self.predict_kernels(X), period=self.period)

    def _encode_angles(self, X):
        columns = []
        for column, period in zip(X.T, self.feature_period or [None] * X.shape[1], strict=True):
            angle = column * (2 * math.pi / period) if period else None
            columns += [np.cos(angle), np.sin(angle)] if period else [column]
        return np.column_stack(columns)

    def _make_input_tensor(self, X):
        features = self._encode_angles(X) if self.feature_period else X
        return torch.from_numpy(((features - self.x_mean) / self.x_scale).astype(np.float32))

    def _make_target_tensor(self, y):
        return torch.from_numpy(((y - self.y_mean) / self.y_scale).astype(np.float32))[:, None]

    @staticmethod
    def _decode_outputs(outputs):
        logits, means, log_scales = outputs.chunk(3, 1)
        return logits.log_softmax(1), means, log_scales.clamp(-7, 7)

    def _compute_log_density(self, outputs, targets):
        log_weights, means, log_scales = self._decode_outputs(outputs)
        if self.period:
            concentration = torch.exp(-2 * log_scales)
            log_kernels = -2 * concentration * torch.sin((targets - means) / 2) ** 2 - torch.log(
                2 * math.pi * torch.special.i0e(concentration)
            )
        else:
            residuals = (targets - means) * torch.exp(-log_scales)
            log_kernels = -0.5 * residuals**2 - log_scales - 0.5 * math.log(2 * math.pi)
        return (log_weights + log_kernels).logsumexp(1)

    def _train_network(self, inputs, targets, seed):
        torch.manual_seed(seed)
        network = torch.nn.Sequential(
            torch.nn.Linear(inputs.shape[1], 64),
            torch.nn.ReLU(),
            torch.nn.Linear(64, 64),
            torch.nn.ReLU(),
            torch.nn.Linear(64, 3 * N_KERNELS),
        )
        if self.period:
            with torch.no_grad():
                network[-1].bias[N_KERNELS : 2 * N_KERNELS] = torch.arange(N_KERNELS) * (
                    2 * math.pi / N_KERNELS
                )
        parameters = list(network.parameters())
        optimizer = torch.optim.Adam(parameters, lr=2e-3, fused=True)
        batch_size, max_epochs_no_improvement = (128, 30) if len(inputs) > 2000 else (64, 50)
        order = torch.randperm(len(inputs))
        validation_rows, training_rows = order.tensor_split([round(0.15 * len(inputs))])
        best_loss, best_epoch, best_network = math.inf, 0, network
        for epoch in range(2000):
            for batch in training_rows[torch.randperm(len(training_rows))].split(batch_size):
                optimizer.zero_grad()
                (
                    -self._compute_log_density(network(inputs[batch]), targets[batch]).mean()
                ).backward()
                torch.nn.utils.clip_grad_norm_(parameters, 5, foreach=True)
                optimizer.step()
            with torch.no_grad():
                loss = (
                    -self._compute_log_density(
                        network(inputs[validation_rows]), targets[validation_rows]
                    )
                    .mean()
                    .item()
                )
            if loss < best_loss:
                best_loss, best_epoch, best_network = loss, epoch, copy.deepcopy(network)
            elif epoch - best_epoch >= max_epochs_no_improvement:
                break
        return best_network
