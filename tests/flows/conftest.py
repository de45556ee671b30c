import os
from pathlib import Path

import pytest

from tests.commands import User
from tests.servers import QUIET

os.environ.update(QUIET)


@pytest.fixture
def user(tmp_path: Path) -> User:
    return User(tmp_path)
