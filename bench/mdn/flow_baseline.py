"""A conditional neural spline flow from zuko, trained by the default recipe of the sbi package."""

import copy

import numpy as np
import torch
import zuko

N_TRANSFORMS, N_BINS, HIDDEN_SIZES = 5, 10, (50, 50)
BATCH_SIZE, LEARNING_RATE, MAX_GRADIENT_NORM = 200, 5e-4, 5.0
VALIDATION_FRACTION, MAX_EPOCHS_WITHOUT_IMPROVEMENT = 0.1, 20


class SplineFlow:
    """Adam on standardized columns, with early stopping and the weights of the best epoch."""

    def __init__(self, seed):
        self.seed = seed

    def fit(self, X, y):
        torch.manual_seed(self.seed)
        self.moments = [(values.mean(axis=0), values.std(axis=0)) for values in (X, y)]
        features, targets = self._standardize(X, y)
        self.flow = zuko.flows.NSF(
            y.shape[1],
            X.shape[1],
            bins=N_BINS,
            transforms=N_TRANSFORMS,
            hidden_features=HIDDEN_SIZES,
        )
        optimizer = torch.optim.Adam(self.flow.parameters(), LEARNING_RATE)
        n_validation = int(VALIDATION_FRACTION * len(X))
        best_score, best_epoch, best_state, epoch = -np.inf, 0, None, 0
        while epoch - best_epoch < MAX_EPOCHS_WITHOUT_IMPROVEMENT:
            epoch += 1
            for rows in (n_validation + torch.randperm(len(X) - n_validation)).split(BATCH_SIZE):
                optimizer.zero_grad()
                (-self.flow(features[rows]).log_prob(targets[rows]).mean()).backward()
                torch.nn.utils.clip_grad_norm_(self.flow.parameters(), MAX_GRADIENT_NORM)
                optimizer.step()
            if (score := self.score(X[:n_validation], y[:n_validation])) > best_score:
                best_score, best_epoch = score, epoch
                best_state = copy.deepcopy(self.flow.state_dict())
        self.flow.load_state_dict(best_state)
        return self

    @torch.no_grad()
    def score(self, X, y):
        """Return the mean log density of `y`, in its own units."""
        features, targets = self._standardize(X, y)
        log_jacobian = -np.log(self.moments[1][1]).sum()
        return self.flow(features).log_prob(targets).mean().item() + log_jacobian

    def _standardize(self, X, y):
        return [
            torch.as_tensor((values - mean) / scale, dtype=torch.float32)
            for values, (mean, scale) in zip((X, y), self.moments, strict=True)
        ]
