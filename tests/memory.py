import tracemalloc


def traced_peak(call):
    """The most that Python and NumPy hold during `call`, in the best of three runs.

    Any one run may compile a kernel, or be the one in which the interpreter enlarges a table.
    """
    peaks = []
    for _ in range(3):
        tracemalloc.start()
        try:
            call()
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    return min(peaks)
