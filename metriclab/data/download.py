"""Fetch a data set's archive, verify it, and unpack it safely."""

import hashlib
import shutil
import tarfile
import tempfile
from importlib.metadata import version
from pathlib import Path

from metriclab.console import progress_bar
from metriclab.errors import InputError

TIMEOUT = 60  # seconds of silence
MAX_UNPACKED = 20 * 2**30  # bytes


def download_archive(url: str, md5: str, root: Path, name: str) -> None:
    """Put the folder `name` of the tar archive at `url` into `root`, whole or not at all."""
    from filelock import FileLock

    try:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / f".{name}.lock"), tempfile.TemporaryDirectory(prefix=".", dir=root) as scratch:
            if (root / name).exists():
                return  # another process got there first
            archive = Path(scratch, "archive")
            if (found := _fetch(url, archive)) != md5:
                raise InputError(f"The download from {url} has checksum {found}, not {md5}. Try again.")
            unpack(archive, Path(scratch, "unpacked"))
            Path(scratch, "unpacked", name).rename(root / name)
    except OSError as error:  # those of requests included
        raise InputError(
            f"Cannot download {url} to {root}: {error}. Try again, or unpack it there yourself."
        ) from None


def _fetch(url: str, target: Path) -> str:
    """Write `url` to `target`, and return its MD5."""
    import requests

    # Hosts turn away libraries' default names. Compressed once more, the archive's size would be unknown.
    headers = {"User-Agent": f"metriclab/{version('metriclab')}", "Accept-Encoding": "identity"}
    digest = hashlib.md5(usedforsecurity=False)
    with (
        requests.get(url, headers=headers, stream=True, timeout=TIMEOUT) as response,
        target.open("wb") as file,
        progress_bar("Downloading, in MB") as progress,
    ):
        response.raise_for_status()
        total = int(response.headers.get("Content-Length", 0))
        for chunk in response.iter_content(2**20):
            file.write(chunk)
            digest.update(chunk)
            progress(file.tell() >> 20, max(total, file.tell()) >> 20)
    return digest.hexdigest()


def unpack(archive: Path, folder: Path) -> None:
    """Unpack plain files and folders. Links, devices and paths that lead out of `folder` are refused."""
    total = 0
    try:
        with tarfile.open(archive) as tar:
            for member in tar:
                total += member.size
                if total > MAX_UNPACKED:
                    raise tarfile.TarError(f"it unpacks to over {MAX_UNPACKED >> 30} GB")
                target = (folder / member.name).resolve()
                if not (member.isfile() or member.isdir()) or not target.is_relative_to(folder.resolve()):
                    raise tarfile.TarError(f"'{member.name}' is not a plain file inside it")
                if source := tar.extractfile(member):
                    target.parent.mkdir(parents=True, exist_ok=True)
                    with target.open("wb") as file:
                        shutil.copyfileobj(source, file)
    except (tarfile.TarError, EOFError) as error:
        raise InputError(f"The archive is refused: {error}.") from None
