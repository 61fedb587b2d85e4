import hashlib
import io
import tarfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from threading import Thread

import pytest

from metriclab.data import download
from metriclab.data.readers import cub
from metriclab.errors import InputError

FILES = {"images.txt": b"1 a/1.jpg", "image_class_labels.txt": b"1 1", "classes.txt": b"1 a"}


class ChoosyHost(SimpleHTTPRequestHandler):
    def do_GET(self):
        if self.headers["User-Agent"].startswith("metriclab/"):
            super().do_GET()
        else:
            self.send_error(403)


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(ChoosyHost, directory=tmp_path)) as server:
        Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def publish(tmp_path, monkeypatch, host):
    """A function that makes a local archive stand in for CUB's."""

    def save(extra=None):
        path = tmp_path / "source.tgz"
        with tarfile.open(path, "w:gz") as tar:
            for name, content in FILES.items():
                member = tarfile.TarInfo(f"CUB_200_2011/{name}")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
            if extra:
                tar.addfile(extra)
        monkeypatch.setattr(cub, "URL", f"{host}/{path.name}")
        monkeypatch.setattr(cub, "MD5", hashlib.md5(path.read_bytes()).hexdigest())
        return path

    return save


def assert_refused(root, message):
    with pytest.raises(InputError, match=message):
        cub.read_cub(root, download=True)
    assert [path.name for path in root.iterdir() if path.suffix != ".lock"] == []


def test_cub_is_downloaded_on_request_and_once(tmp_path, publish):
    archive, root = publish(), tmp_path / "new" / "data"
    with pytest.raises(InputError, match=r"data\.download=true"):
        cub.read_cub(root)
    assert cub.read_cub(root, download=True).paths.tolist() == ["images/a/1.jpg"]
    archive.unlink()
    assert cub.read_cub(root, download=True).root == root / "CUB_200_2011"


def test_a_failed_download_leaves_nothing(tmp_path, publish):
    archive = publish()
    archive.write_bytes(archive.read_bytes()[:-9])
    assert_refused(tmp_path / "data", "checksum")
    archive.unlink()
    assert_refused(tmp_path / "data", "Cannot download .*404")


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("../../../escaped", tarfile.REGTYPE),
        ("{tmp}/escaped", tarfile.REGTYPE),
        ("CUB_200_2011/link", tarfile.SYMTYPE),
        ("CUB_200_2011/link", tarfile.LNKTYPE),
        ("CUB_200_2011/pipe", tarfile.FIFOTYPE),
    ],
)
def test_an_archive_cannot_reach_outside_its_folder(tmp_path, publish, name, kind):
    member = tarfile.TarInfo(name.format(tmp=tmp_path))
    member.type, member.linkname = kind, str(tmp_path)
    publish(member)
    assert_refused(tmp_path / "data", "not a plain file inside")
    assert not (tmp_path / "escaped").exists()


def test_an_archive_that_unpacks_too_large_is_refused(tmp_path, publish, monkeypatch):
    publish()
    monkeypatch.setattr(download, "MAX_UNPACKED", 10)
    assert_refused(tmp_path / "data", "unpacks to over")
