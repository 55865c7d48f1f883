import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raytop.errors import UsageError
from raytop.sources.hosts.watch import named_hosts
from raytop.sources.ssh import command as ssh
from raytop.sources.ssh.hostlist import MOST_HOSTS, expand


@pytest.mark.parametrize(
    "expression, names",
    [
        ("n[08-10]", "n08 n09 n10"),
        ("n[8-10]", "n8 n9 n10"),
        ("n[1,03]-ib, x\ty", "n1-ib n03-ib x y"),
        ("r[1-2]n[1-2]", "r1n1 r1n2 r2n1 r2n2"),
        ("a[1-2]b[1-2]c[1]", "a1b1c1 a2b1c1 a1b2c1 a2b2c1"),
        ("me@10.0.0.[1-2],fd00::1", "me@10.0.0.1 me@10.0.0.2 fd00::1"),
    ],
)
def test_ranges(expression, names):
    assert expand(expression) == names.split()


@pytest.mark.parametrize(
    "expression, cause",
    [
        ("n[3-1]", "backwards"),
        ("n[1-", "pair up"),
        ("n[[1]]", "pair up"),
        ("n[a-b]", "needs numbers"),
        ("n[]", "needs numbers"),
        ("n[0-99999999999]", "more than 65536"),
        ("a[0-999]b[0-999]c[0-999]", "more than 65536"),
        ("-oProxyCommand=x", "not a host name"),
        ("me@-v", "not a host name"),
        ("-l@host", "not a host name"),
        ("a;b", "not a host name"),
        ("$(id)", "not a host name"),
        ("a\x1b[1]", r"'a\\x1b"),
        ("n1,2", "not a host name"),
        ("host:2222", "ssh/config"),
        (" , ", "names no host"),
    ],
)
def test_a_wrong_list_says_why(expression, cause):
    with pytest.raises(UsageError, match=f"^--hosts.*{cause}"):
        named_hosts(None, expression)


def test_the_largest_list():
    assert len(expand(f"n[1-{MOST_HOSTS}]")) == MOST_HOSTS


@pytest.mark.parametrize(
    "content",
    [
        b"gpu01\ngpu02",
        b"# rack 1\n\n  gpu01  # head\n\tgpu02\n\n",
        b"gpu01\r\ngpu02\r\n",
        b"gpu01\rgpu02\r",
        b"\xef\xbb\xbfgpu01\n\xef\xbb\xbfgpu02\n",
        "gpu01\r\ngpu02\r\n".encode("utf-16"),
        b"# caf\xe9\ngpu01\xc2\xa0\ngpu02\n",
        b"gpu01\ngpu01\ngpu02\nGPU01\n",
        b"gpu01 slots=8\ngpu02 slots = 8 max_slots=16\n",
        b"gpu01:8\ngpu02:8\n",
        b"gpu01 8\ngpu02 8 all.q@gpu02 UNDEFINED\n",
        b"gpu[01-02] slots=8\n",
        b"gpu01,gpu02\n",
        b"gpu01 gpu01 gpu02 gpu02\n",
    ],
)
def test_host_files_as_people_keep_them(tmp_path, content):
    (tmp_path / "hosts").write_bytes(content)
    assert named_hosts(str(tmp_path / "hosts"), "gpu02,me@x") == ["gpu01", "gpu02", "me@x"]


@pytest.mark.parametrize(
    "line", [b"[gpus]", b"slots=8", b"8", b"gpu[1-", b"a|b", b"10.0.0.1 gpu1", b"\0\xff", b"h:2222"]
)
def test_a_bad_line_gets_its_number(tmp_path, line):
    (tmp_path / "hosts").write_bytes(b"# first\r\ngpu01\r\n" + line)
    with pytest.raises(UsageError, match="hosts, line 3: "):
        named_hosts(str(tmp_path / "hosts"), None)


def test_a_file_that_is_missing_empty_or_endless(tmp_path):
    (tmp_path / "empty").write_text("# none\n")
    for path, cause in (("gone", "No such file"), ("empty", "names no host"), ("/dev/zero", "MiB")):
        with pytest.raises(UsageError, match=cause):
            named_hosts(str(tmp_path / path), None)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.text("ab1[]-,@:;$' \n\u00b2", max_size=10))
def test_whatever_is_accepted_is_one_plain_word_after_the_options(expression):
    try:
        names = expand(expression)
    except UsageError:
        return
    for name in names:
        assert not name.startswith("-") and "@-" not in name[name.rfind("@") :]
        assert not set(name) - set("ab0123456789-@:")
        assert ssh.command(name, "true")[-3:-1] == ["--", name]
