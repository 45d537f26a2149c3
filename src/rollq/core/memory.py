"""How rollq's own server processes manage memory. A library must leave this to its host."""

import ctypes
import gc
import platform

from rollq.core.limits import MIB


def tune_for_serving() -> None:
    """Call this once all is imported."""
    # By default glibc gives each message-sized block back to the system, and faults in the next.
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, arena_max = -1, -3, -8
        for option, value in ((trim_threshold, 64 * MIB), (mmap_threshold, 16 * MIB), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(option, value)
    # Left alone, the collector keeps rescanning everything that was imported.
    gc.freeze()
