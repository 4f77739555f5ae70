"""What the MNIST experiments share."""

import functools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch
from tqdm import tqdm


@functools.cache
def load(path):
    """Training images and labels, then test ones. Images are flat and in [0, 1]."""
    with np.load(path) as file:
        arrays = [torch.tensor(file[name]) for name in ("x_train", "y_train", "x_test", "y_test")]
    return [a.flatten(1) / 255 if a.ndim > 1 else a.long() for a in arrays]


def in_parallel(function, jobs):
    """`function(**job)` for each job, one to a core. Each result comes back merged with its job."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(os.cpu_count(), context, torch.set_num_threads, (1,)) as pool:
        futures = [pool.submit(function, **job) for job in jobs]
        return [job | future.result() for job, future in zip(jobs, tqdm(futures))]


def best(runs, key, score="accuracy"):
    """The value of `key` with the highest mean score."""
    values = sorted({run[key] for run in runs})
    return max(values, key=lambda v: np.mean([run[score] for run in runs if run[key] == v]))


def permutations(count, seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randperm(784, generator=generator) for _ in range(count)]


@torch.no_grad()
def accuracy(predict, x, y):
    return 100 * (predict(x).argmax(1) == y).float().mean().item()
