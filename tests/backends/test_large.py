"""Indices past 2³¹. Zeroed memory that is never written takes no space on the host."""

import importlib

from gpu_ewc._arrays.buffers import Buffers
from gpu_ewc._ops import formulas
from gpu_ewc._ops.plan import Pass

from ..kits import only
from ..standins import machine

SIZE = 2**31 + 4099


@only("numpy", "gpu-cupy")
def test_more_than_2_to_the_31_elements(kit, request):
    xp = importlib.import_module(kit.library)
    params, gradients, anchor = (xp.zeros(SIZE, "float16") for _ in range(3))
    params[-4100:] = 2
    state = [Buffers.of(params, "fisher"), Buffers.of(anchor, "anchor")]
    if kit.library in machine.served:  # Half a million blocks would take minutes there.
        request.addfinalizer(lambda: setattr(machine.state(), "last_blocks", 0))
        machine.state().last_blocks = 3
    else:
        assert Pass(formulas.penalty, ["params"], state, None).total([params]) == 8 * 4100
    if kit.library == "cupy":
        add = Pass(formulas.add_gradient, ["params", "gradients"], state, None)
        add(([params], [gradients]), (1.0,))
        assert gradients[-4101:].tolist() == [0] + [4] * 4100
