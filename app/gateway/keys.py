"""API keys, from --api-key and the keys file. Only their digests are kept."""

import hashlib
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from headrace.app.errors import ApiError
from headrace.app.gateway.quotas import Quota
from headrace.engine.errors import StartupError

_ANONYMOUS = "anonymous"
_FLAG_KEY = "default"  # the name of --api-key
_SENDABLE = re.compile(r"[!-~]+")  # what survives in an Authorization header
_SENDABLE_RULE = "must be printable ASCII, with no spaces, and not empty"
_UNQUOTED = ("int_type", "float_type", "bool_type")  # errors that quotes around a value cause

_Limit = Annotated[int, Field(gt=0, lt=1 << 53)]


@dataclass(frozen=True, eq=False)
class Key:
    """`name` is the engine's tenant, and stands for the key in logs and metrics."""

    name: str
    weight: float = 1.0
    quota: Quota = field(default_factory=Quota)
    admin: bool = False  # may change what every key is served
    sees_all_use: bool = False  # /metrics shows it every key's name and tokens


class Keyring:
    def __init__(self, api_key: str | None = None, file: Path | None = None) -> None:
        # Everyone on an open server; else only a trusted router, and public routes.
        self.anonymous = Key(_ANONYMOUS, admin=api_key is None and file is None, sees_all_use=True)
        self._by_digest: dict[str, Key] = {}
        if api_key is not None:
            if not _SENDABLE.fullmatch(api_key):
                raise StartupError(f"api_key {_SENDABLE_RULE}")
            self._add(_digest(api_key), Key(_FLAG_KEY, admin=file is None, sees_all_use=True))
        for entry in _read(file) if file else ():
            quota = Quota(entry.requests_per_minute, entry.tokens_per_minute, entry.max_concurrent)
            key = Key(entry.name, entry.weight, quota, admin=entry.admin, sees_all_use=entry.admin)
            self._add(entry.digest, key)

    @property
    def required(self) -> bool:
        return bool(self._by_digest)

    @property
    def names(self) -> list[str]:
        return [key.name for key in self._by_digest.values()] or [_ANONYMOUS]

    @property
    def digests(self) -> list[str]:
        return list(self._by_digest)

    def named(self, name: str) -> Key | None:
        """For work that goes on after its request has ended."""
        keys = self._by_digest.values() if self.required else [self.anonymous]
        return next((key for key in keys if key.name == name), None)

    def authenticate(self, headers: Mapping[str, str]) -> Key:
        """From HTTP's headers or gRPC's metadata. Raises a 401."""
        if not self.required:
            return self.anonymous
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        for secret in filter(None, map(str.strip, offered)):
            # A look-up by digest tells a timing attack nothing about the key.
            if key := self._by_digest.get(_digest(secret)):
                return key
        problem = "The API key is not valid" if any(offered) else "An API key is needed"
        raise ApiError(
            401,
            f"{problem}. Send one as 'Authorization: Bearer KEY'.",
            code="invalid_api_key",
            headers={"www-authenticate": "Bearer"},
        )

    def _add(self, digest: str, key: Key) -> None:
        if key.name == _ANONYMOUS:
            raise StartupError(f"the key name {_ANONYMOUS!r} is reserved")
        if key.name in self.names:
            raise StartupError(f"two keys are named {key.name!r}")
        if twin := self._by_digest.get(digest):
            raise StartupError(f"the keys {twin.name!r} and {key.name!r} are the same")
        self._by_digest[digest] = key


class _Entry(BaseModel):
    # A misspelt limit must not pass as no limit.
    model_config = ConfigDict(extra="forbid", strict=True)

    name: str = Field(min_length=1, max_length=128)
    key: str | None = None
    sha256: str | None = Field(None, pattern="^[0-9a-fA-F]{64}$")
    weight: float = Field(1.0, ge=1e-3, le=1e6)
    requests_per_minute: _Limit | None = None
    tokens_per_minute: _Limit | None = None
    max_concurrent: _Limit | None = None
    admin: bool = False

    @model_validator(mode="after")
    def _has_one_secret(self) -> Self:
        if (self.key is None) == (self.sha256 is None):
            raise ValueError("give either key or sha256")
        if self.key is not None and not _SENDABLE.fullmatch(self.key):
            raise ValueError(f"key {_SENDABLE_RULE}")
        return self

    @property
    def digest(self) -> str:
        return self.sha256.lower() if self.sha256 else _digest(self.key or "")


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid")

    key: list[_Entry] = Field(min_length=1)  # an empty file must not leave the server open


def _read(file: Path) -> list[_Entry]:
    try:
        return _File.model_validate(tomllib.loads(file.read_text("utf-8-sig"))).key
    except OSError as error:
        problem = error.strerror
    except UnicodeDecodeError:
        problem = "it is not UTF-8"
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        problem = f"it is not valid TOML: {error}"
    except ValidationError as error:
        first = error.errors()[0]  # never its input, which may be a key
        place = " ".join(str(p + 1 if isinstance(p, int) else p) for p in first["loc"])
        problem = f"{place}: {first['msg'].removeprefix('Value error, ')}"
        if first["type"] in _UNQUOTED and isinstance(first["input"], str):
            problem += ", without quotes"
        if first["loc"] == ("key",):
            problem = "it needs at least one [[key]] table"
    raise StartupError(f"the keys file {file} cannot be used: {problem}")


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
