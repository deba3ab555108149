"""Writing files that survive a crash, and that change nothing outside their own folder."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path


class HeldFolder:
    """A folder by its identity. By its name, it would be whichever has that name by now."""

    def __init__(self, path: Path) -> None:
        self._name, self.fd = path, os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        handle = Path("/proc/self").resolve() / "fd" / str(self.fd)  # Child processes can use it.
        self._handle = handle if self.is_at(handle) else path

    @property
    def path(self) -> Path:
        """To write under. On Linux it follows the folder when that is renamed."""
        if not self.is_at(self._handle):
            raise OSError(errno.ENOENT, "The run was moved; move it back to", str(self._name))
        return self._handle

    @property
    def location(self) -> Path:
        """Where the user finds it now."""
        return self._name if self.is_at(self._name) else self._handle.resolve()

    def is_at(self, path: Path) -> bool:
        return path.exists() and os.path.samestat(path.stat(), os.fstat(self.fd))

    def close(self) -> None:
        os.close(self.fd)


def own_folder(path: Path) -> Path:
    """Makes it if need be. What lies behind a link may be anyone's, so a link will not do."""
    if path.is_symlink():
        link = path.parent.resolve() / path.name
        raise OSError(errno.EEXIST, "A run writes nothing through a link", str(link))
    path.mkdir(exist_ok=True)
    return path


def remove(path: Path) -> None:
    """Whatever has this name. Of a link, only the link."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def replacing(path: Path, suffix: str = "") -> Iterator[Path]:
    """Yields a free name to write to, which takes the place of `path` unless the writing fails.

    So a link at `path` is replaced, not followed. `suffix` is for writers that go by it.
    """
    partial = path.with_name(f"{path.name}.partial{suffix}")
    partial.unlink(missing_ok=True)
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_durably(path: Path, data: bytes) -> None:
    """Afterwards, or after a crash at any point, `path` is either as before or complete."""
    with replacing(path) as partial, partial.open("xb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    sync_directory(path.parent)


def open_to_append(path: Path) -> FileIO:
    """Refuses a symbolic link, and parts a hard link from its twins, as `cp -al` leaves them."""
    if path.is_file() and path.lstat().st_nlink > 1:
        write_durably(path, path.read_bytes())
    return FileIO(path, "a+", opener=lambda name, how: os.open(name, how | os.O_NOFOLLOW, 0o666))


def sync_directory(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
