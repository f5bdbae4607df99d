"""A bounded folder of files that later processes can read, in the user's private cache folder.

The files hold pickles and machine code, so whoever can write one can run code as the user. A folder
that anyone else can write to is therefore not used. Nothing here ever raises or warns: an entry
that cannot be read is a miss, and one that cannot be written is left out.
"""

import hashlib
import logging
import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

from mtl_ppl.support.concurrency import Lock

_LOGGER = logging.getLogger(__name__)

_SUFFIX = ".compiled"
_CHECKSUM_BYTES = hashlib.sha256().digest_size
# Each time that a process has written this share of the limit, it makes twice as much room.
_SHARE_BETWEEN_TRIMS = 0.1


class DiskCache:
    """Bytes by key. Any number of threads and processes may use one folder at once."""

    def __init__(self, folder: Path, most_bytes: float) -> None:
        self._folder = folder
        self._most_bytes = most_bytes
        self._bytes_until_trim = 0.0
        self._lock = Lock()

    def read(self, key: bytes) -> bytes | None:
        """Return what was written under the key, unless it is missing or damaged."""
        path = self._path(key)
        try:
            with path.open("rb") as file:
                if not (_is_private(self._folder.stat()) and _is_private(os.fstat(file.fileno()))):
                    return None
                checksum, contents = file.read(_CHECKSUM_BYTES), file.read()
        except OSError:
            return None
        if checksum != _checksum(key, contents):
            return None
        with suppress(OSError):
            os.utime(path)  # which marks it as recently used
        return contents

    def write(self, key: bytes, contents: bytes) -> bool:
        """Keep the contents under the key, and return whether that succeeded."""
        if len(contents) > _SHARE_BETWEEN_TRIMS * self._most_bytes:
            return False
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not _is_private(self._folder.stat()):
                return False
            self._make_room(len(contents))
            # Readers see the whole file or none. One that is left half-written is trimmed in time.
            handle, temporary = tempfile.mkstemp(_SUFFIX, dir=self._folder)
            with open(handle, "wb") as file:
                file.writelines([_checksum(key, contents), contents])
            os.replace(temporary, self._path(key))
        except OSError as error:
            _LOGGER.info("Compiled code is not kept in %s.", self._folder, exc_info=error)
            return False
        return True

    def _path(self, key: bytes) -> Path:
        return self._folder / (hashlib.sha256(key).hexdigest() + _SUFFIX)

    def _make_room(self, num_bytes: int) -> None:
        with self._lock:
            if num_bytes > self._bytes_until_trim:
                self._trim((1 - 2 * _SHARE_BETWEEN_TRIMS) * self._most_bytes)
                self._bytes_until_trim = _SHARE_BETWEEN_TRIMS * self._most_bytes
            self._bytes_until_trim -= num_bytes

    def _trim(self, room: float) -> None:
        """Delete the least recently used of our own files, until the rest fit in the room."""
        files = {}
        for path in self._folder.glob("*" + _SUFFIX):
            with suppress(FileNotFoundError):  # another process has just trimmed or renamed it
                files[path] = path.stat()
        for path in sorted(files, key=lambda path: -files[path].st_mtime_ns):
            room -= files[path].st_size
            if room < 0:
                path.unlink(missing_ok=True)


def _checksum(key: bytes, contents: bytes) -> bytes:
    return hashlib.sha256(hashlib.sha256(key).digest() + contents).digest()


def _is_private(status: os.stat_result) -> bool:
    """Whether only this user can write to it. Windows keeps a user's whole cache folder so."""
    if not hasattr(os, "geteuid"):
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
