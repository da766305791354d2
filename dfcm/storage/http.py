"""The fsspec file system for HTTP URLs. It needs aiohttp, so it is imported only on demand."""

import contextlib
import string
from collections.abc import Iterator
from typing import IO, Any
from urllib.parse import quote, urlsplit

from aiohttp import ClientError, ClientResponseError
from fsspec.implementations.http import HTTPFileSystem
from yarl import URL

from dfcm.errors import InputError, redact_urls

_ERRORS_BY_STATUS = {401: PermissionError, 403: PermissionError, 404: FileNotFoundError}


class WebFileSystem(HTTPFileSystem):
    """Adds `login` (user:password) and `query` to each request, so that paths hold no secrets."""

    def __init__(self, login: str = "", query: str = "", **options: Any) -> None:
        super().__init__(**options)
        self.login, self.query = login, query

    def encode_url(self, url: str) -> URL:
        url = url.replace("://", f"://{self.login}@", 1) if self.login else url
        # A signature may cover the exact bytes of the query, so it is not encoded again.
        query = quote(self.query, safe=string.punctuation)
        return URL(f"{super().encode_url(url)}?{query}".removesuffix("?"), encoded=True)

    def stat_file(self, url: str, display_name: str) -> dict[str, Any] | None:
        """fsspec's `info`; None if the status is 404."""
        try:
            return self.info(url)
        except FileNotFoundError as error:  # fsspec raises this for every failure
            converted = _convert_error(display_name, error.__cause__ or error)
        if not isinstance(converted, FileNotFoundError):
            raise converted
        return None

    @contextlib.contextmanager
    def open_stream(self, url: str, display_name: str) -> Iterator[IO[bytes]]:
        try:
            # Without `size`, fsspec would request it first, and hide the cause of a failure.
            with self.open(url, "rb", block_size=0, size=1) as stream:
                yield stream
        except ClientError as error:
            raise _convert_error(display_name, error) from None

    async def _cat_file(
        self, url: str, start: int | None = None, end: int | None = None, **options: Any
    ) -> bytes:
        """fsspec's hook for reading a file or a byte range. zarr calls it."""
        try:
            return await super()._cat_file(url, start, end, **options)
        except ClientError as error:
            raise _convert_error(url, error) from None
        except ValueError as error:
            if "range requests" not in str(error):
                raise
            raise InputError(
                f"The server of {url} ignores Range requests, which are needed to read part of a "
                "shard. Download the store, or serve it from a server that supports Range."
            ) from None


def url_to_fs(url: str, storage_options: dict[str, Any]) -> tuple[WebFileSystem, str]:
    """The file system, and `url` without its credentials and query."""
    scheme, netloc, path, query, _ = urlsplit(url)
    login, _, host = netloc.rpartition("@")
    # A server may label a .gz file `Content-Encoding: gzip`. Its reader expects it compressed.
    options = {"auto_decompress": not path.lower().endswith(".gz")} | storage_options
    fs = WebFileSystem(login=login, query=query, **options)
    return fs, f"{scheme}://{host}{path.rstrip('/')}"


def _convert_error(display_name: str, error: BaseException) -> OSError:
    """aiohttp's error as an OSError, without the password and the query."""
    if not isinstance(error, ClientResponseError):
        return ConnectionError(f"Cannot read {display_name}: {redact_urls(str(error))}")
    error_type = _ERRORS_BY_STATUS.get(error.status, ConnectionError)
    return error_type(f"{display_name}: {error.status} {error.message}")
