"""The documented formulas in float64 NumPy, sharing no code with the package."""

import numpy as np


def penalty(strength, fisher, anchor, params):
    return strength / 2 * float(np.sum(fisher * (params - anchor) ** 2))


def gradient(strength, fisher, anchor, params):
    return strength * fisher * (params - anchor)


def moving_average(alpha, fisher, gradients):
    return alpha * fisher + (1 - alpha) * gradients**2


def batch_fisher(samples, count=None):
    return np.sum(np.square(samples), axis=0) / max(len(samples) if count is None else count, 1)


def padded(array, shape):
    return np.pad(array, [(0, new - old) for old, new in zip(array.shape, shape)])
