import pytest

from clickmill.data.files import web
from clickmill.data.readers import columnar, text
from tests.data.web import serving


@pytest.fixture(scope="module")
def small_pieces():
    """A few rows to a piece, so that small files have many seams."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "PIECE_BYTES", 700)
        patch.setattr(columnar, "PIECE_ROWS", 7)
        yield


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(web, "_RETRY", web._RETRY.new(backoff_factor=0))
    with serving() as served:
        yield served
