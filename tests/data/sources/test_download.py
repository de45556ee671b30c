import base64
import hashlib
import json
import random
import subprocess
import tarfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import Mock
from urllib.parse import quote

import huggingface_hub
import pytest
from huggingface_hub.utils import httpx

from clickmill.core.errors import ClickmillError, UserError
from clickmill.core.events import Events
from clickmill.data.files.listing import matches
from clickmill.data.sources import download
from clickmill.operations.recipes import load_recipe
from tests.commands import User, finish
from tests.data.logs import line
from tests.data.web import serving

MB = 2**20
CONTENT = random.Random(0).randbytes(3 * MB)


@pytest.fixture
def kaggle(site, tmp_path, monkeypatch):
    """Downloads a stand-in for the archive from the given paths of the site."""
    checksum = ("md5", hashlib.md5(CONTENT).hexdigest())
    stand_in = replace(download.ARCHIVES["kaggle"], addresses=(), size=3 * MB, checksum=checksum)
    monkeypatch.setitem(download.ARCHIVES, "kaggle", stand_in)
    site.files |= {"/good": CONTENT, "/page": b"<html>Moved</html>", "/rotten": CONTENT[::-1]}

    def fetch(*paths):
        mirrors = [site.address + path for path in paths]
        return Path(download.download("kaggle", str(tmp_path / "data"), [], mirrors, Events()))

    return fetch


def test_dead_and_wrong_mirrors_are_passed_over(kaggle, site, tmp_path, monkeypatch):
    with pytest.raises(ClickmillError, match=r"(?s)404.*offers 18 bytes.*md5 checksum") as caught:
        kaggle("/gone?token=hunter2", "/page", "/rotten")
    assert "hunter2" not in str(caught.value)
    assert not matches(str(tmp_path / "data"))
    path = kaggle("/gone", "/page", "/rotten", "/good")
    assert path.read_bytes() == CONTENT
    monkeypatch.chdir(tmp_path)
    assert load_recipe("kaggle").data.paths == [str(path)]

    site.asked.clear()
    assert (kaggle("/good"), site.asked) == (path, [])
    path.write_bytes(b"mine")
    with pytest.raises(UserError, match="is there already"):
        kaggle("/good")
    assert path.read_bytes() == b"mine"


@pytest.mark.parametrize("ranges", [True, False])
def test_a_download_goes_on_from_where_it_stopped(kaggle, site, ranges):
    site.cuts["/good"] = [MB, MB, 0, 0, 0]
    with pytest.raises(ClickmillError, match="Run the same command again"):
        kaggle("/good")
    site.asked.clear()
    site.ranges = ranges
    assert kaggle("/page", "/good").read_bytes() == CONTENT
    assert site.asked[1:] == [("/good", f"bytes={2 * MB}-")]


def test_a_good_mirror_is_not_blamed_for_another_s_bytes(kaggle, site):
    site.cuts["/rotten"] = [MB, 0, 0, 0]
    assert kaggle("/rotten", "/good").read_bytes() == CONTENT


PARTS = {"part-00000.parquet": b"first", "part-00007.parquet": b"second"}


def serve_day(site, next_page_at):
    """Day 23, listed on two pages as the hub does it. Returns the path of its last part."""
    repository, day = "datasets/criteo/CriteoClickLogs", "data/day=2015-03-10"
    listing = f"/api/{repository}/tree/main/"
    pages = [f"{listing}{quote(day, safe='')}?recursive=false&expand=false"]
    pages.append(f"{pages[0]}&cursor=2")
    for page, (name, content) in zip(pages, PARTS.items(), strict=True):
        lfs = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 1}
        entry = {"type": "file", "path": f"{day}/{name}", "oid": "0", "size": len(content)}
        site.files[page] = json.dumps([entry | {"lfs": lfs}]).encode()
        site.files[last := f"/{repository}/resolve/main/{day}/{name}"] = content
    site.headers[pages[0]] = {"Link": f'<{next_page_at}{pages[1]}>; rel="next"'}
    return last


def test_a_mirror_alone_is_asked_and_gets_its_password_but_no_token(site, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_hunter3")
    with serving() as hub:
        serve_day(site, hub.address)
        download.download("terabyte", str(tmp_path / "open"), [23], [site.address], Events())
        assert not any(headers["Authorization"] for headers in site.request_headers)
        assert not any("torch" in headers["User-Agent"] for headers in site.request_headers)

        site.authorization = "Basic " + base64.b64encode(b"me:hunter2").decode()
        mirror = site.address.replace("://", "://me:hunter2@") + "/"
        with pytest.raises(ClickmillError, match="HTTP 401") as caught:
            download.download(
                "terabyte", str(tmp_path), [23], [mirror.replace("2@", "@")], Events()
            )
        assert "hunter" not in str(caught.value)
        folder = download.download("terabyte", str(tmp_path), [23], [mirror], Events())
    assert {Path(file).name: Path(file).read_bytes() for file in matches(folder)} == PARTS
    assert not hub.asked


def test_a_terabyte_day_appears_only_when_whole(site, tmp_path, monkeypatch):
    last = serve_day(site, site.address)
    monkeypatch.chdir(tmp_path)
    (pattern,) = load_recipe("terabyte").data.paths

    def fetch():
        download.download(
            "terabyte", "data", [23], [f"{site.address}/dead", site.address], Events()
        )

    site.files[last] = b"rotten"
    with pytest.raises(ClickmillError, match="sha256 checksum is wrong"):
        fetch()
    assert matches(pattern) == []
    site.files[last] = b"second"
    site.asked.clear()
    fetch()
    assert {Path(file).name: Path(file).read_bytes() for file in matches(pattern)} == PARTS
    assert not [path for path, _ in site.asked if "part-00000" in path]


def test_the_hub_s_own_downloader_neither_resumes_nor_verifies(site, tmp_path, monkeypatch):
    """Once this fails, ``hf_hub_download`` may be able to fetch the files that the hub has."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr("huggingface_hub.file_download.time", Mock(wraps=time, sleep=Mock()))
    path, rotten = "/datasets/criteo/logs/resolve/main/part", 4 * CONTENT[::-1]
    checksum = hashlib.sha256(4 * CONTENT).hexdigest()
    site.files[path], site.cuts[path] = rotten, [11 * MB, *[0] * 20]
    site.headers[path] = {"X-Repo-Commit": "0" * 40, "X-Linked-Etag": checksum}
    where = {"endpoint": site.address, "local_dir": tmp_path, "cache_dir": tmp_path / "cache"}
    fetch = partial(huggingface_hub.hf_hub_download, "criteo/logs", "part", **where)

    with pytest.raises(httpx.RemoteProtocolError):
        fetch(repo_type="dataset", token=False)
    assert site.asked[-1][1] == f"bytes={10 * MB}-"
    site.cuts.clear()
    assert Path(fetch(repo_type="dataset", token=False)).read_bytes() == rotten
    assert site.asked[-1] == (path, None)


def test_days_are_chosen_by_number():
    assert download.parse_days("terabyte", "23, 0-2,1") == [0, 1, 2, 23]
    for wrong in (None, "24", "3-1", "monday"):
        with pytest.raises(UserError, match="--days 0-2,23"):
            download.parse_days("terabyte", wrong)


def test_the_command_shows_the_terms_and_waits_for_a_yes(site, tmp_path):
    (tmp_path / "dac_sample.txt").write_text(line() * 100_000)
    with tarfile.open(tmp_path / "sample", "w:gz", compresslevel=1) as archive:
        archive.add(tmp_path / "dac_sample.txt", "dac_sample.txt")
    whole = (tmp_path / "sample").read_bytes()
    site.files |= {"/cut": whole[:-100], "/whole": whole}
    mirrors = [word for path in site.files for word in ("--mirror", site.address + path)]
    user, words = User(tmp_path), ["download", "kaggle-sample", *mirrors]
    refused = finish(user.start(*words, stdin=subprocess.DEVNULL), status=2)
    assert "Criteo's own terms" in refused.stderr
    assert not site.asked
    assert "it is a damaged archive" in user.run(*words, "--yes").stderr
    assert (tmp_path / "data/kaggle-sample/dac_sample.tar.gz").read_bytes() == whole
