"""Learn from a stream whose task changes without notice, with and without OnlineEWC.

The stream is scikit-learn's 8×8 digits, and now and then its pixels are shuffled anew. A drift
detector watches the training loss.
"""

import argparse

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_digits
from torch import nn
from tqdm import tqdm

from gpu_ewc import DriftSignal
from gpu_ewc.torch import OnlineEWC

CHANGES, STEPS, EVERY = (700, 1550, 2230), 3000, 20


def learn(ewc_lambda, seed):
    """Held-out accuracy on each task over time, the steps of the detections, and the OnlineEWC."""
    torch.manual_seed(seed)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images, shuffled = ((images - images.mean(0)) / 8).float(), torch.randperm(len(labels))
    held_out, seen = shuffled[:450], shuffled[450:]
    tasks = [images[:, torch.randperm(64)] for _ in range(len(CHANGES) + 1)]
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)

    ewc = OnlineEWC(model, ewc_lambda)
    ewc.attach(optimizer)

    history, detections = [], []
    for step in tqdm(range(STEPS), desc=f"λ = {ewc_lambda:g}"):
        x, rows = tasks[sum(step >= c for c in CHANGES)], seen[torch.randint(len(seen), (32,))]
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x[rows]), labels[rows])
        loss.backward()
        optimizer.step()
        if ewc.update(loss) is DriftSignal.DRIFT:
            detections.append(step)
        if (step + 1) % EVERY == 0:
            hits = [model(task[held_out]).argmax(1) == labels[held_out] for task in tasks]
            history.append([100 * hit.float().mean().item() for hit in hits])
    return torch.tensor(history), detections, ewc


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", default="drifting_stream.png", help="where to save the plot")
    args = parser.parse_args()
    torch.set_num_threads(1)  # The network is too small to share out.
    runs = {"no EWC": learn(0, args.seed), "OnlineEWC": learn(1e4, args.seed)}
    _, detections, ewc = runs["OnlineEWC"]
    print(f"\nTrue changes: {list(CHANGES)}\nDetections:   {detections}")
    print("\nHeld-out accuracy (%) on each task at the end, and the mean")
    figure, panels = plt.subplots(2, figsize=(9, 5), sharex=True, layout="constrained")
    for panel, (name, (history, found, _)) in zip(panels, runs.items()):
        print(f"{name:<10}", *(f"{x:6.1f}" for x in [*history[-1], history[-1].mean()]))
        names = [f"task {task + 1}" for task in range(history.shape[1])]
        panel.plot(range(EVERY, STEPS + 1, EVERY), history, label=names)
        panel.vlines(CHANGES, 0, 100, "0.5", label="true change")
        if name == "OnlineEWC":
            panel.vlines(found, 0, 100, "black", "dotted", label="detection")
        panel.set(title=name, ylabel="held-out accuracy (%)")
    panels[1].set_xlabel("step")
    figure.legend(*panels[1].get_legend_handles_labels(), loc="outside right center")
    figure.savefig(args.plot, dpi=110)
    if detections:
        print(f"\n{ewc.report()}")
    print(f"\nSaved {args.plot}")


if __name__ == "__main__":
    main()
