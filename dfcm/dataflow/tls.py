"""Keep one failed TLS connection from breaking the others on its event loop.

When a socket call fails, CPython's `ssl` module can leave the error in OpenSSL's per-thread queue
(CPython issue 148594). The next read of any other TLS socket on that thread then raises it.

This module is also a dask preload: `dask worker --preload dfcm.dataflow.tls`.
"""

import contextlib
import ssl

from tornado.iostream import IOStream, SSLIOStream


def install_error_isolation() -> None:
    """Patch this process's TLS streams. It is idempotent."""
    SSLIOStream.close_fd = _close_socket  # type: ignore[method-assign, assignment]


def dask_setup(server: object) -> None:
    """The entry point that dask calls in a scheduler, nanny or worker that preloads this module."""
    install_error_isolation()


def _close_socket(stream: SSLIOStream) -> None:
    """tornado closes a stream directly after any failed handshake, read or write."""
    try:
        IOStream.close_fd(stream)
    finally:
        _clear_error_queue()


def _clear_error_queue() -> None:
    """`ssl` exposes no ERR_clear_error, but calls it when a handshake runs out of input."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    with contextlib.suppress(ssl.SSLError):
        context.wrap_bio(ssl.MemoryBIO(), ssl.MemoryBIO()).do_handshake()
