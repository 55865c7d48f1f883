import pytest

from raytop.errors import UsageError
from raytop.sources.http.address import find_address, find_headers, find_token, parse_address


@pytest.mark.parametrize(
    ("pasted", "url"),
    [
        ("head", "http://head:8265"),
        (" head:8266/ ", "http://head:8266"),
        ("HTTP://Head:8265/#/overview", "http://head:8265"),
        ("head:8265/#/jobs?from=http://x", "http://head:8265"),
        ("http://head", "http://head"),
        ("https://gate/ray/team/?x=1#/cluster", "https://gate/ray/team"),
        ("head:6379", "http://head:8265"),
        ("ray://head:10001", "http://head:8265"),
        ("::1", "http://[::1]:8265"),
        ("[fd00::1]:8266", "http://[fd00::1]:8266"),
        ("0.0.0.0:8265", "http://127.0.0.1:8265"),
        ("https://ann:long-secret@gate/ray", "https://gate/ray"),
    ],
)
def test_addresses_as_people_paste_them(pasted, url):
    assert parse_address(pasted).url == url


@pytest.mark.parametrize(
    "pasted", ["", "http://", "head:port", "head:99999", "ftp://head", "a b", "[::1", "a\x1b[2J"]
)
def test_what_is_no_address(pasted):
    with pytest.raises(UsageError, match="is not an address") as refusal:
        parse_address(pasted)
    assert "\x1b" not in str(refusal.value)


@pytest.mark.parametrize(
    ("environ", "url"),
    [
        ({}, "http://127.0.0.1:8265"),
        ({"RAY_ADDRESS": "auto"}, "http://127.0.0.1:8265"),
        ({"RAY_ADDRESS": "head:6380"}, "http://head:8265"),
        ({"RAY_ADDRESS": "ray://head:20001"}, "http://head:8265"),
        ({"RAY_ADDRESS": "http://head:9000"}, "http://head:9000"),
        ({"RAY_ADDRESS": "a:6379", "RAY_API_SERVER_ADDRESS": "b:1234"}, "http://b:1234"),
    ],
)
def test_rays_environment(environ, url):
    assert find_address(None, environ).url == url


def test_the_token_is_found_in_rays_order(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert find_token(None, {}) is None
    (tmp_path / ".ray").mkdir()
    for name in (".ray/auth_token", "path", "flag"):
        (tmp_path / name).write_bytes(b"\xef\xbb\xbftoken-of-%s\r\n" % name.encode())
    environ = {}
    assert find_token(None, environ).value == "token-of-.ray/auth_token"
    environ["RAY_AUTH_TOKEN_PATH"] = str(tmp_path / "path")
    assert find_token(None, environ).value == "token-of-path"
    environ["RAY_AUTH_TOKEN"] = "token-of-variable"
    assert find_token(None, environ)[::2] == ("token-of-variable", False)
    assert find_token(str(tmp_path / "flag"), environ)[::2] == ("token-of-flag", True)


@pytest.mark.parametrize("content", ["", "two\nsecret-lines"])
def test_a_bad_token_is_named_but_not_quoted(tmp_path, content):
    (tmp_path / "token").write_text(content)
    with pytest.raises(UsageError, match="the token in") as refusal:
        find_token(str(tmp_path / "token"), {})
    assert "secret-lines" not in str(refusal.value)


def test_headers():
    address = parse_address("https://ann:pw@gate")
    environ = {"RAY_JOB_HEADERS": '{"x-team": "a", "X-Zone": "z"}'}
    assert find_headers(["X-Team: b:c"], environ, address) == {
        "Authorization": "Basic YW5uOnB3",
        "X-Team": "b:c",
        "X-Zone": "z",
    }


@pytest.mark.parametrize("header", ["no colon", "X: a\r\nY: b", "X: \u00e9"])
def test_a_bad_header(header):
    with pytest.raises(UsageError, match="--header"):
        find_headers([header], {}, parse_address("head"))
