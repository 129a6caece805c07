"""Decoding images as people save them, and the guards on where they come from."""

import base64
import contextlib
import http.server
import struct
import threading
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile

from hexinfer import EngineOptions, HexinferError, RequestError
from hexinfer.adapters.io.images import ImageOpener, fetching
from support.vision import data_url, picture, saved

PICTURE = picture(36, 28)
PNG = saved(PICTURE)


def pixels(given, **options):
    return np.asarray(ImageOpener(EngineOptions(**options))(given).decode()).astype(int)


def test_every_way_to_give_an_image_gives_its_pixels(tmp_path):
    (path := tmp_path / "a b.png").write_bytes(PNG)
    array, text = np.asarray(PICTURE), base64.urlsafe_b64encode(PNG).decode().rstrip("=")
    for given in (
        *(PICTURE, array, torch.tensor(array).permute(2, 0, 1), PNG, path),
        *(data_url(PICTURE), f" DATA:image/jpeg;BASE64,{text}\n"),
        f"data:image/png;base64,{base64.encodebytes(PNG).decode()}",
        *(path.as_uri(), str(path), path.name),
        *(saved(PICTURE, "WEBP", lossless=True), saved(PICTURE, "GIF")),
        saved(PICTURE, "GIF", save_all=True, append_images=[picture(36, 28, 1)]),
        saved(PICTURE.quantize()),
    ):
        assert (pixels(given, allowed_local_media_path=tmp_path) == array).all()


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP"])
def test_a_photograph_is_turned_upright(form):
    exif = Image.Exif()
    exif[0x0112] = 6
    file = saved(PICTURE.rotate(90, expand=True), form, exif=exif, quality=100, subsampling=0)
    assert np.abs(pixels(file) - np.asarray(PICTURE)).mean() < (20 if form == "WEBP" else 2)


@pytest.mark.parametrize(
    ("file", "colour"),
    [
        (saved(Image.new("RGBA", (4, 4), (0, 0, 0, 0))), (255, 255, 255)),
        (saved(Image.new("RGBA", (4, 4), (255, 0, 0, 128))), (255, 127, 127)),
        (saved(Image.new("LA", (4, 4), (0, 0))), (255, 255, 255)),
        (saved(Image.new("P", (4, 4), 0), "GIF", transparency=0), (255, 255, 255)),
        (saved(Image.new("1", (4, 4), 1)), (255, 255, 255)),
        (saved(Image.new("L", (4, 4), 90), "JPEG"), (90, 90, 90)),
        (saved(Image.new("I;16", (4, 4), 90 << 8)), (90, 90, 90)),
        (Image.new("I", (4, 4), 90 << 8), (90, 90, 90)),
        (saved(Image.new("CMYK", (4, 4), (255, 0, 0, 0)), "JPEG"), (0, 255, 255)),
        (saved(Image.new("RGB", (4, 4), "red"), exif=b"Exif\0\0II*\0\xff\xff"), (255, 0, 0)),
    ],
    ids=["clear", "half", "grey alpha", "palette", "bits", "grey", "I;16", "I", "CMYK", "bad EXIF"],
)
def test_any_mode_becomes_rgb_on_white(file, colour):
    assert np.abs(pixels(file) - colour).max() <= 1


def claiming(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        (claiming(9000, 9000), {}, "9000 x 9000.*--max-image-pixels"),
        (claiming(60_000, 60_000), {}, "too many pixels"),
        (PICTURE, {"max_image_pixels": 1000}, "--max-image-pixels"),
        (data_url(PICTURE), {"max_image_bytes": len(PNG) - 1}, "--max-image-bytes"),
        (saved(PICTURE, "TIFF"), {}, "not PNG, JPEG, WebP or GIF"),
        ("data:image/png,abc", {}, "base64"),
        ("data:image/png;base64,abcde", {}, "base64"),
        ("ftp://127.0.0.1/a.png", {}, "starts with data:"),
        ("a.png", {}, "--allowed-local-media-path"),
        (np.zeros((4, 4, 3)), {}, r"uint8 .* not float64 of shape \(4, 4, 3\)"),
        (b"", {}, "empty"),
        (base64.encodebytes(PNG).decode(), {}, "bare base64"),
        (7, {}, "An image is"),
    ],
    ids=range(13),
)
def test_a_bad_image_is_refused_before_decoding(given, options, message, monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    with pytest.raises(RequestError, match=message):
        pixels(given, **options)


def test_a_file_that_was_cut_off_is_refused():
    with pytest.raises(RequestError, match="damaged"):
        pixels(saved(PICTURE, "JPEG")[:-200])


def test_no_file_outside_the_allowed_folder_is_read(tmp_path):
    for folder in ("media", "media-private"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "a.png").write_bytes(PNG)
    allowed, outside = tmp_path / "media", tmp_path / "media-private" / "a.png"
    (allowed / "link.png").symlink_to(outside)
    for name in (
        *(outside.as_uri(), str(outside), "../media-private/a.png", "link.png", "none.png", "."),
        *(f"{allowed.as_uri()}/%2e%2e/media-private/a.png", f"{allowed.as_uri()}/a%00.png"),
    ):
        with pytest.raises(RequestError, match="is not a file under"):
            pixels(name, allowed_local_media_path=allowed)
    with pytest.raises(HexinferError, match="must be a folder"):
        pixels(PNG, allowed_local_media_path=outside)


class _Host(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        route, _, target = self.path.partition("?")
        self.send_response({"/to": 302, "/loop": 302, "/missing": 404}.get(route, 200))
        self.send_header("Location", target or route)
        self.send_header("Content-Encoding", "gzip" if route == "/gzip" else "identity")
        self.end_headers()
        with contextlib.suppress(OSError):
            self.wfile.write(PNG)
            while route in ("/endless", "/slow") and not self.server.done.wait(0.01):
                self.wfile.write(bytes(1 << 16 if route == "/endless" else 1))

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def hosting():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Host) as server:
        server.asked, server.done = [], threading.Event()
        server.name = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.done.set()
            server.shutdown()


def test_only_allowed_hosts_are_asked_even_after_a_redirect():
    with hosting() as allowed, hosting() as other:
        options = {"allowed_media_domains": [allowed.name]}
        assert (pixels(f"http://{allowed.name}/to?/a.png", **options) == np.asarray(PICTURE)).all()
        for url, given in (
            (f"http://{other.name}/a.png", {}),
            (f"http://{other.name}/a.png", options),
            (f"http://{allowed.name}@{other.name}/a.png", options),
            (f"http://{allowed.name}/to?http://{other.name}/a.png", options),
        ):
            with pytest.raises(RequestError, match=f"{other.name}.*--allowed-media-domains"):
                pixels(url, **given)
        assert not other.asked
        pixels(f"http://{other.name}/a.png", allowed_media_domains="127.0.0.1")
        assert other.asked == ["/a.png"]


def test_a_host_that_misbehaves_gets_a_refusal(monkeypatch):
    with hosting() as host:
        options = {"allowed_media_domains": [host.name], "max_image_bytes": "1MiB"}
        for path, message in (
            ("missing", "404"),
            ("loop", "redirects"),
            ("endless", "over 1048"),
            ("gzip", "compresses"),
        ):
            with pytest.raises(RequestError, match=message):
                pixels(f"http://{host.name}/{path}", **options)
        monkeypatch.setattr(fetching, "_SECONDS", 0.2)
        with pytest.raises(RequestError, match=r"took over|timed out"):
            pixels(f"http://{host.name}/slow", **options)
