import asyncio
import base64
import os

import pytest

from jaxserve.config import EngineConfig
from jaxserve.errors import RequestError, StartupError
from jaxserve.media import sources
from tests.media.files import data_url, image_host, picture, saved

PNG = saved(picture())
LOOPBACK = {"allowed_media_domains": ["127.0.0.1"]}


def reads(*urls, **settings):
    images = sources.read_images(urls, EngineConfig(model="m", **settings), "f")
    return [image.tobytes() for image in images] == [picture().tobytes()] * len(urls)


def refusal(*urls, **settings):
    with pytest.raises(RequestError) as caught:
        reads(*urls, **settings)
    return str(caught.value)


@pytest.fixture
def host():
    with image_host() as server:
        yield server


def test_data_urls_are_read_as_tools_write_them():
    wrapped = base64.encodebytes(PNG).decode().replace("\n", "\r\n")
    assert reads(data_url(PNG + b"\0").rstrip("="), f" DATA:image/jpeg;charset=a;BASE64,{wrapped}")


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("data:image/png,private", "of the form"),
        ("data:image/png;base64,private!", "not valid base64"),
        ("data:image/png;base64,privateé", "not valid base64"),
        ("private.png", "needs a data:"),
        ("http://[private", "not valid"),
        ("http:private", "no http or https host"),
    ],
)
def test_a_bad_url_is_refused_and_not_quoted(url, message):
    assert message in refusal(url) and "private" not in refusal(url)


def test_bytes_are_limited_for_each_image_and_together(monkeypatch, host, tmp_path):
    monkeypatch.setattr(sources, "MAX_BYTES", len(PNG))
    monkeypatch.setattr(sources, "MAX_TOTAL_BYTES", 2 * len(PNG))
    (path := tmp_path / "large.png").write_bytes(PNG + b"\0")
    settings = LOOPBACK | {"allowed_local_media_path": tmp_path}
    assert reads(data_url(PNG), host.url, **settings)
    assert "together" in refusal(data_url(PNG), host.url, data_url(PNG), **settings)
    for url in (data_url(PNG + b"\0"), path.as_uri(), f"{host.url}/endless"):
        assert "is larger than" in refusal(url, **settings)


def test_no_host_is_asked_by_default(host):
    assert "--allowed-media-domains" in refusal(host.url)
    assert not host.asked


def test_only_named_hosts_are_asked_redirects_included(host):
    with image_host() as other:
        unnamed = other.url.replace("127.0.0.1", "localhost")
        with_user = unnamed.replace("//", "//127.0.0.1@")
        for url in (unnamed, with_user, f"{host.url}/to/{unnamed}"):
            assert "is on 'localhost'" in refusal(url, **LOOPBACK)
        assert not other.asked
        assert reads(f"{host.url}/to/{unnamed}", allowed_media_domains=["LocalHost", "127.0.0.1"])
    assert reads(f"{host.url}/to//a.png", **LOOPBACK)


def test_a_fetch_that_fails_says_why(monkeypatch, host, tmp_path):
    assert "status 404" in refusal(f"{host.url}/missing", **LOOPBACK)
    assert "redirected over" in refusal(f"{host.url}/loop", **LOOPBACK)
    assert "no http or https" in refusal(f"{host.url}/to/{tmp_path.as_uri()}", **LOOPBACK)
    monkeypatch.setattr(sources, "FETCH_SECONDS", 0.05)
    assert "too long" in refusal(f"{host.url}/held", **LOOPBACK)


def test_a_fetch_works_in_a_notebook(host):
    async def cell():
        return reads(host.url, **LOOPBACK)

    assert asyncio.run(cell())


def test_files_are_read_only_under_the_named_folder(tmp_path):
    inside, outside = tmp_path / "media", tmp_path / "media2"
    for folder in (inside, outside):
        folder.mkdir()
        (folder / "a é.png").write_bytes(PNG)
    (inside / "link").symlink_to(outside)
    (tmp_path / "alias").symlink_to(inside)
    os.mkfifo(inside / "pipe")
    settings = {"allowed_local_media_path": tmp_path / "alias"}
    assert reads((inside / "a é.png").as_uri(), f"file://{inside}/a é.png", **settings)
    assert "needs --allowed-local-media-path" in refusal((inside / "a é.png").as_uri())
    for path in ("2/a é.png", "2/absent", "/../media2/a é.png", "/%2e%2e/media2", "/link/a é.png"):
        assert "is not under" in refusal(f"file://{inside}{path}", **settings)
    for path, message in (("pipe", "plain file"), ("absent", "No such file"), ("%00", "not valid")):
        assert message in refusal(f"file://{inside}/{path}", **settings)


@pytest.mark.parametrize(
    "setting",
    [
        {"allowed_media_domains": ["*"]},
        {"allowed_media_domains": ["https://example.com"]},
        {"allowed_media_domains": ["example.com:80"]},
        {"allowed_local_media_path": "no such folder"},
        {"limit_mm_per_prompt": {"images": 1}},
        {"limit_mm_per_prompt": {"image": -1}},
    ],
)
def test_a_setting_that_would_not_do_what_it_seems_to_stops_the_start(setting):
    with pytest.raises(StartupError, match=next(iter(setting))):
        EngineConfig(model="m", **setting)
