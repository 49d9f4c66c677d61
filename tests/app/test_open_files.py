import resource

import pytest

from headrace.app.open_files import raise_open_file_limit

FILES = resource.RLIMIT_NOFILE


def test_the_limit_rises():
    limit, most = resource.getrlimit(FILES)
    resource.setrlimit(FILES, (256, most))
    try:
        raise_open_file_limit()
        assert resource.getrlimit(FILES)[0] in (most, 10240)
    finally:
        resource.setrlimit(FILES, (limit, most))


@pytest.mark.parametrize(("limit", "expected"), [(256, 10240), (20000, 20000)])
def test_it_rises_where_an_infinite_limit_is_refused_as_on_macos(monkeypatch, limit, expected):
    limits = [limit, resource.RLIM_INFINITY]

    def set_limits(_, wanted):
        if wanted[0] == resource.RLIM_INFINITY:
            raise ValueError("current limit exceeds maximum limit")
        limits[:] = wanted

    monkeypatch.setattr(resource, "getrlimit", lambda _: limits)
    monkeypatch.setattr(resource, "setrlimit", set_limits)
    raise_open_file_limit()
    assert limits == [expected, resource.RLIM_INFINITY]
