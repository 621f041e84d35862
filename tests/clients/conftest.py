from collections.abc import Iterator

import pytest

import weather
from harness import SCRIPTED, Server


@pytest.fixture(scope="session", params=SCRIPTED, ids=lambda model: model.name)
def server(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Server]:
    flags = ["--context", str(weather.CONTEXT), "--keep-alive-ms", "50"]
    with request.param.serve(
        tmp_path_factory.mktemp("model"), weather.rules(request.param), *flags
    ) as server:
        yield server
