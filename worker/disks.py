"""What the worker needs to know of the disk under its data."""

import contextlib
import fcntl
import logging
import os
import tempfile
from pathlib import Path

from rollq.core.limits import MIB

log = logging.getLogger(__name__)

ROOM = 4 * MIB
"""A disk with less than this free counts as full. It is a few of the largest messages."""
_MOUNTS = Path("/proc/self/mountinfo")
_NETWORK = (
    *("9p", "beegfs", "ceph", "cifs", "gpfs", "lustre", "nfs", "panfs", "smb", "wekafs"),
    *("fuse.ceph", "fuse.gcsfuse", "fuse.glusterfs", "fuse.juicefs", "fuse.s3fs", "fuse.sshfs"),
)


def claim(path: Path) -> int:
    """Lock a file until the returned descriptor is closed. `BlockingIOError` means that another has it."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o644)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def has_room(folder: Path) -> bool:
    """Finds out by writing, since a quota does not show in the free space."""
    try:
        with tempfile.TemporaryFile(dir=folder) as probe:
            probe.write(os.urandom(ROOM))
    except OSError:
        return False
    return True


def warn_if_remote(folder: Path) -> None:
    """Only Linux says what a folder is on."""
    with contextlib.suppress(OSError):
        device = folder.stat().st_dev
        for mount in _MOUNTS.read_text(errors="replace").splitlines():
            ids, _, source = mount.partition(" - ")
            kind = source.split()[0]
            if ids.split()[2] == f"{os.major(device)}:{os.minor(device)}" and kind.startswith(_NETWORK):
                log.warning(
                    "%s is on a network file system (%s), where commits are slow and a lock that fails can "
                    "corrupt the data; use a local disk",
                    folder,
                    kind,
                )
                return
