"""Which pages and programs may call the server."""

import pytest

from saguaro.cli.serve import _origins
from saguaro.config import Settings
from saguaro.errors import OptionError
from tests.server.conftest import serving

APP, OTHER = "https://app.example", "https://other.example"
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key, x-stainless-os"}


def test_other_sites_pages_are_kept_out(served):
    assert served.http.get("/v1/models", headers={"Origin": served.url}).status_code == 200
    refused = served.http.get("/v1/models", headers={"Origin": OTHER})
    assert refused.status_code == 403 and "--allowed-origins" in refused.json()["error"]["message"]


def test_a_site_that_points_its_name_at_this_machine_is_kept_out(served):
    rebound = {"Host": "other.example:8000"}
    assert served.http.get("/v1/models", headers=rebound | {"Origin": "http://other.example:8000"}).status_code == 403
    assert served.http.get("/v1/models", headers=rebound).status_code == 200
    local = {"Host": "localhost:8000", "Origin": "http://localhost:8000"}
    assert served.http.get("/v1/models", headers=local).status_code == 200


def test_an_allowed_origin_gets_cors_and_its_preflight_needs_no_key(target):
    with serving(Settings(target), api_key="voilà", allowed_origins=[APP]) as served:
        http = served.http
        preflight = http.options("/v1/messages", headers=PREFLIGHT | {"Origin": APP})
        assert (preflight.status_code, preflight.headers["access-control-allow-origin"]) == (200, APP)
        assert "x-stainless-os" in preflight.headers["access-control-allow-headers"]
        refused = http.options("/v1/messages", headers=PREFLIGHT | {"Origin": OTHER})
        assert refused.status_code == 403 and "--allowed-origins" in refused.text

        without_key = http.post("/v1/messages", headers={"Origin": APP})
        assert without_key.json()["error"]["type"] == "authentication_error"
        assert without_key.headers["access-control-allow-origin"] == APP  # so that the page can read why
        assert http.get("/api/tags", headers={"x-api-key": "voilà".encode()}).status_code == 200
        assert http.get("/api/tags", headers={"x-api-key": "voila"}).json() == {
            "error": "the API key is missing or wrong"
        }


@pytest.mark.parametrize("given", [f"{APP}/, {OTHER.upper()}", f'["{APP}", "{OTHER}"]'])
def test_origins_as_people_write_them(given):
    assert _origins(given) == [APP, OTHER]


@pytest.mark.parametrize("given", ["app.example", f"{APP}/chat", "https://*.example", ""])
def test_what_no_browser_would_send_is_refused(given):
    with pytest.raises(OptionError, match="--allowed-origins takes"):
        _origins(given)
