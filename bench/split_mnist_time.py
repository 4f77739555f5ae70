"""What EWC with a full-data exact Fisher adds to a Split MNIST run. The runs take turns."""

from .split_mnist import run


def main(path, device, quick):
    run(path, 2, 0, 1e5)  # loads the data and the kernels
    jobs = [(0, 0), (0, 1e5), (1, 1e5), (1, 0)]
    steps = 2 if quick else 2000
    return {"runs": [{"seed": s, "strength": x} | run(path, steps, s, x) for s, x in jobs]}
