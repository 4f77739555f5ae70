"""Indices past 2³¹. Zeroed memory that is never written takes no space on the host."""

import numpy as np

from gpu_ewc import ops
from gpu_ewc._backends import formulas
from gpu_ewc._buffers import Buffers

from ..cuda import emulator
from ..kits import only

SIZE = 2**31 + 4099


@only("numpy", "emulated-cupy", "gpu-cupy")
def test_more_than_2_to_the_31_elements(kit):
    if kit.device == "cuda":
        import cupy as xp
    else:
        xp = np
    params, gradients, anchor = (xp.zeros(SIZE, np.float16) for _ in range(3))
    params[-4100:] = 2
    if kit.device == "emulated":
        params, gradients, anchor = (a.view(emulator.ndarray) for a in (params, gradients, anchor))
        emulator.current.last_blocks = 3
    state = [Buffers.of(params, "fisher"), Buffers.of(anchor, "anchor")]
    if kit.device != "emulated":
        assert ops.Pass(formulas.penalty, ["params"], state, None).total([params]) == 8 * 4100
    if kit.library == "cupy":
        add = ops.Pass(formulas.add_gradient, ["params", "gradients"], state, None)
        add(([params], [gradients]), (1.0,))
        assert gradients[-4101:].tolist() == [0] + [4] * 4100
