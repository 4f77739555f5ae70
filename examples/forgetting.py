"""Watch a small network forget, and watch EWC stop it.

The network learns four versions of scikit-learn's 8×8 digits in turn, each with its pixels
shuffled differently. Its parameters are one flat array: NumPy's, or CuPy's where there is a GPU.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import tqdm

from gpu_ewc import ElasticWeightConsolidation, StreamingEWC

try:
    ElasticWeightConsolidation(0.0, backend="cuda")
except ValueError as reason:
    print(reason)
    xp = np
else:
    import cupy as xp

METHODS = "no EWC", "streaming EWC", "batch EWC"
TASKS, STEPS, EVERY, BATCH, HIDDEN, RATE = 4, 1000, 20, 32, 128, 3e-3
SAMPLES = 600  # images for each Fisher estimate
SHAPES = {"w1": (64, HIDDEN), "b1": (HIDDEN,), "w2": (HIDDEN, 10), "b2": (10,)}
ENDS = np.cumsum([np.prod(shape) for shape in SHAPES.values()]).tolist()
ONE_HOT = xp.eye(10, dtype=np.float32)


def make_tasks(rng):
    """For each task: training images and labels, then held-out ones."""
    images, labels = load_digits(return_X_y=True)
    images = ((images - images.mean(0)) / 8).astype(np.float32)
    x, x_test, y, y_test = train_test_split(images, labels, stratify=labels, random_state=0)
    orders = [rng.permutation(64) for _ in range(TASKS)]
    return [[xp.asarray(a) for a in (x[:, o], y, x_test[:, o], y_test)] for o in orders]


def layers(flat):
    """Views of a flat array's weights and biases, by name."""
    parts = zip(SHAPES.items(), [0, *ENDS], ENDS)
    return {name: flat[start:end].reshape(shape) for (name, shape), start, end in parts}


def joined(parts, *rows):
    """The inverse of `layers`, for each of any `rows`."""
    return xp.concatenate([part.reshape(*rows, -1) for part in parts], axis=-1)


def make_network(rng):
    w1, w2 = (rng.normal(0, shape[0] ** -0.5, shape) for shape in (SHAPES["w1"], SHAPES["w2"]))
    return joined(xp.asarray(x, np.float32) for x in (w1, np.zeros(HIDDEN), w2, np.zeros(10)))


def forward(params, x):
    net = layers(params)
    hidden = xp.maximum(x @ net["w1"] + net["b1"], 0)
    logits = hidden @ net["w2"] + net["b2"]
    odds = xp.exp(logits - logits.max(1, keepdims=True))
    return hidden, odds / odds.sum(1, keepdims=True)


def backward(params, x, y):
    """The gradient of the batch's mean cross-entropy."""
    hidden, probabilities = forward(params, x)
    outer = (probabilities - ONE_HOT[y]) / len(x)
    inner = outer @ layers(params)["w2"].T * (hidden > 0)
    return joined([x.T @ inner, inner.sum(0), hidden.T @ outer, outer.sum(0)])


def fisher_rows(params, x):
    """√p · ∇log p for each image and class. Their squares add up to the exact Fisher."""
    x, classes = xp.repeat(x, 10, axis=0), xp.tile(ONE_HOT, (len(x), 1))
    hidden, probabilities = forward(params, x)
    outer = (classes - probabilities) * xp.sqrt((classes * probabilities).sum(1, keepdims=True))
    inner = outer @ layers(params)["w2"].T * (hidden > 0)
    w1, w2 = x[:, :, None] * inner[:, None], hidden[:, :, None] * outer[:, None]
    return joined([w1, inner, w2, outer], len(x))


def adam(params):
    """A function that takes one Adam step."""
    (mean, square), count = xp.zeros((2, len(params)), np.float32), 0

    def step(gradients):
        nonlocal count, mean, square, params
        count += 1
        rate = RATE * (1 - 0.999**count) ** 0.5 / (1 - 0.9**count)
        mean += 0.1 * (gradients - mean)
        square += 0.001 * (gradients * gradients - square)
        params -= rate * mean / (xp.sqrt(square) + 1e-8)

    return step


def train(method, seed):
    """Held-out accuracy on every task, in percent, over the course of training."""
    rng = np.random.default_rng(seed)
    tasks, params = make_tasks(rng), make_network(rng)
    streaming = StreamingEWC(params, ewc_lambda=1e4, hold_fisher=True)
    batch = ElasticWeightConsolidation(ewc_lambda=30.0, mode="online")
    history = []
    with tqdm(total=TASKS * STEPS, desc=f"{method:<14}", unit="step") as progress:
        for x, y, _, _ in tasks:
            step = adam(params)
            for i, rows in enumerate(xp.asarray(rng.integers(len(x), size=(STEPS, BATCH))), 1):
                gradients = backward(params, x[rows], y[rows])
                if method == "streaming EWC":
                    streaming.pre_update(params, gradients)
                elif method == "batch EWC":
                    batch.add_gradient(params, gradients)
                step(gradients)
                if i % EVERY == 0:
                    hits = [forward(params, task[2])[1].argmax(1) == task[3] for task in tasks]
                    history.append([100 * float(hit.mean()) for hit in hits])
                    progress.update(EVERY)
            if method == "streaming EWC":
                streaming.set_anchor(params)
            elif method == "batch EWC":
                batch.compute_fisher(fisher_rows(params, x[:SAMPLES]), sample_count=SAMPLES)
                batch.consolidate(params)
    return np.array(history)


def plot(histories, path):
    figure, panels = plt.subplots(1, TASKS, figsize=(12, 3), sharey=True, layout="constrained")
    steps = np.arange(EVERY, TASKS * STEPS + 1, EVERY)
    for task, panel in enumerate(panels):
        panel.axvspan(task * STEPS, (task + 1) * STEPS, color="0.92", label="being trained")
        for method, history in histories.items():
            panel.plot(steps, history[:, task], label=method)
        panel.set(title=f"Task {task + 1}", xlabel="step", ylim=(0, 100))
    panels[0].set_ylabel("held-out accuracy (%)")
    panels[0].legend(loc="lower left")
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", default="forgetting.png", help="where to save the plot")
    arguments = parser.parse_args()
    print(f"Arrays: {xp.__name__}. Backend: {StreamingEWC(xp.zeros(1)).backend}.")
    histories = {method: train(method, arguments.seed) for method in METHODS}
    print("\nHeld-out accuracy (%) after the last task")
    print(" " * 14, *(f" task {task + 1}" for task in range(TASKS)), "   mean")
    for method, history in histories.items():
        print(f"{method:<14}", *(f"{value:7.1f}" for value in [*history[-1], history[-1].mean()]))
    plot(histories, arguments.plot)
    print(f"\nSaved {arguments.plot}")


if __name__ == "__main__":
    main()
