"""g++, with a cache that several processes can share."""

import hashlib
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
CACHE = HERE.parents[1] / "build" / "standins"
# glibc's checked longjmp refuses to move between stacks, which the fibers do.
_FLAGS = "-std=c++20", "-w", "-fPIC", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE", f"-I{HERE}"
_HEADER = (HERE / "machine.h").read_text()


def built(source, suffix, before=(), after=(), version=""):
    """The file that g++ makes of `source`, with these options before and after it."""
    import fcntl

    before, after = ["g++", *_FLAGS, *map(str, before)], list(map(str, after))
    key = hashlib.sha256(repr((before, after, _HEADER, source, version)).encode()).hexdigest()[:20]
    path, text, partial = (CACHE / (key + end) for end in (suffix, ".cpp", ".partial"))
    if path.exists():
        return path
    CACHE.mkdir(parents=True, exist_ok=True)
    with text.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            text.write_text(source)
            command = [*before, text, *after, "-o", partial]
            done = subprocess.run(command, text=True, capture_output=True)
            assert done.returncode == 0, done.stderr[:4000]
            partial.replace(path)
    return path
