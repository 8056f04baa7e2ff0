"""One HTTP exchange through httpx, bounded in time and size.

Requests go to an httpx transport, through an httpx authentication flow if there is one.
`httpx.AsyncClient` is not put between the two: it logs URLs with their credentials, and reads the
intermediate responses of a flow without a size limit.
"""

import asyncio
import logging
import os
import ssl
import tempfile
import threading
import zlib
from collections.abc import AsyncIterable, Mapping
from contextlib import aclosing
from functools import cache, lru_cache, partial
from http.cookiejar import CookieJar, DefaultCookiePolicy
from urllib.request import getproxies, proxy_bypass

import attrs
import httpx
lazy import aiohttp
lazy import certifi
lazy from httpx_aiohttp import AiohttpTransport

from evalkit.core.scope import pause_trial_timer, run_scope
from evalkit.http.responses import MAX_REPLY_BYTES, MIB, HttpResponse, RequestFailure
from evalkit.http.urls import Auth, find_request_credentials, is_url, redact_url

_logger = logging.getLogger(__name__)

CONNECT_TIMEOUT_SECONDS = 10
# Below the idle timeout of common servers (2 s for gunicorn). A request that is written to a
# closing connection may have arrived, so a turn could not be resent.
_KEEP_ALIVE_SECONDS = 1.5
_IN_MEMORY_BYTES = MIB
_CA_FILE_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
_MAX_AUTH_REQUESTS = 20
_AUTH_CHALLENGE_STATUSES = (401, 407)
# The window size that accepts both a gzip and a zlib header.
_create_decompressor = partial(zlib.decompressobj, zlib.MAX_WBITS | 32)
_DEFAULT_HEADERS = frozendict({"accept": "*/*", "user-agent": "evalkit"})
_EXTENSIONS = frozendict(timeout=httpx.Timeout(None, connect=CONNECT_TIMEOUT_SECONDS).as_dict())


@attrs.define(repr=False)
class Request:
    """An HTTP request, and a record of the attempts to send it.

    Attributes:
        headers: The headers, with lowercase names.
        timeout: The timeout of one attempt in seconds, up to the last byte of the response.
        max_bytes: The maximum size of the response body after decompression.
        statuses: The status of each response from `url`, except authentication challenges.
        auth_credentials: The values that the authentication flow has added.
    """

    url: str
    headers: Mapping[str, str]
    body: bytes | None = None
    method: str = "POST"
    timeout: float | None = None
    max_bytes: int = MAX_REPLY_BYTES
    cookies: httpx.Cookies | None = None
    statuses: list[int] = attrs.field(factory=list, init=False)
    auth_credentials: set[str] = attrs.field(factory=set, init=False)


async def send_request(
    request: Request, auth: Auth | None, transport: httpx.AsyncBaseTransport | None
) -> HttpResponse:
    """Send `request` without retries or redirects, and return the response, whatever its status.

    Raises:
        RequestFailure: If no complete response arrives within the request's limits.
    """
    if transport is None:
        scope = run_scope.get()
        # A sync agent that starts its own event loop cannot use the connections of the run's loop.
        if scope is None or scope.thread_id != threading.get_ident():
            async with _DefaultTransport() as transport:
                return await send_request(request, auth, transport)
        transport = scope.get_or_create(_DefaultTransport, _DefaultTransport)
    try:
        async with asyncio.timeout(request.timeout):
            return await _run_auth_flow(request, auth, transport)
    except RequestFailure:
        raise
    except Exception as error:
        failure = _translate_error(error, request)
    # Raised outside the `except` block, because the original error refers to the request headers.
    raise failure


async def _run_auth_flow(
    request: Request, auth: Auth | None, transport: httpx.AsyncBaseTransport
) -> HttpResponse:
    url, url_auth = _parse_url(request.url)
    outgoing = _build_httpx_request(request, url)
    if (auth := auth or url_auth) is None:
        return await _exchange(request, outgoing, transport)
    original_headers = set(outgoing.headers.multi_items())
    async with aclosing(_to_httpx_auth(auth).async_auth_flow(outgoing)) as flow:
        outgoing = await anext(flow)
        for _ in range(_MAX_AUTH_REQUESTS):
            added_headers = dict(set(outgoing.headers.multi_items()) - original_headers)
            request.auth_credentials.update(
                find_request_credentials(str(outgoing.url), added_headers, is_from_auth=True)
            )
            outgoing.extensions = {**_EXTENSIONS, **outgoing.extensions}
            outgoing.headers["accept-encoding"] = "gzip"
            response = await _exchange(request, outgoing, transport)
            decoded = httpx.Response(
                response.status_code, content=response.content, request=outgoing
            )
            decoded.headers = httpx.Headers(response.headers)
            try:
                outgoing = await flow.asend(decoded)
            except StopAsyncIteration:
                return response
    raise RequestFailure(f"got {_MAX_AUTH_REQUESTS} requests from auth= without a final response")


def _to_httpx_auth(auth: Auth) -> httpx.Auth:
    if isinstance(auth, httpx.Auth):
        return auth
    return httpx.BasicAuth(*auth) if isinstance(auth, tuple) else httpx.FunctionAuth(auth)


@lru_cache(maxsize=256)
def _parse_url(text: str) -> tuple[httpx.URL, httpx.Auth | None]:
    """Split `text` into a URL without user information, and the basic authentication for it."""
    url = httpx.URL(text)
    if not url.userinfo:
        return url, None
    return url.copy_with(userinfo=b""), httpx.BasicAuth(url.username, url.password)


def _build_httpx_request(request: Request, url: httpx.URL) -> httpx.Request:
    headers = {**_DEFAULT_HEADERS, **request.headers, "accept-encoding": "gzip"}
    if request.cookies:
        # httpx would omit the jar's cookies from a request that has its own Cookie header.
        stored = httpx.Request("GET", url)
        request.cookies.set_cookie_header(stored)
        pairs = f"{headers.get('cookie', '')};{stored.headers.get('cookie', '')}".split(";")
        cookies = {pair.partition("=")[0]: pair for pair in map(str.strip, pairs) if pair}
        if cookies:
            headers["cookie"] = "; ".join(cookies.values())
    # With `content=`, httpx would add these two headers by copying all headers twice more.
    headers = {"host": url.netloc.decode(), **headers}
    if request.body is not None or request.method.upper() in ("POST", "PUT", "PATCH"):
        headers["content-length"] = str(len(request.body or b""))
    outgoing = httpx.Request(
        request.method,
        url,
        headers=[(name.encode(), value.encode()) for name, value in headers.items()],
        stream=httpx.ByteStream(request.body or b""),
        extensions=_EXTENSIONS,
    )
    outgoing.read()
    return outgoing


def create_cookie_jar() -> httpx.Cookies:
    """Create a jar that also returns `Secure` cookies over HTTP, as to a development server."""
    return httpx.Cookies(CookieJar(DefaultCookiePolicy(secure_protocols=("https", "http"))))


async def _exchange(
    request: Request, outgoing: httpx.Request, transport: httpx.AsyncBaseTransport
) -> HttpResponse:
    response = await transport.handle_async_request(outgoing)
    try:
        content = await _read_body(response, request.max_bytes)
    finally:
        await response.aclose()
    if request.cookies is not None and "set-cookie" in response.headers:
        response.request = outgoing
        request.cookies.extract_cookies(response)
    status, url = response.status_code, _parse_url(request.url)[0]
    # An authentication flow may also call another URL, such as a token endpoint.
    is_same_url = outgoing.url.netloc == url.netloc and outgoing.url.path == url.path
    if is_same_url and status not in _AUTH_CHALLENGE_STATUSES:
        request.statuses.append(status)
    if _logger.isEnabledFor(logging.DEBUG):
        _logger.debug("%s %s: %d", outgoing.method, redact_url(str(outgoing.url)), status)
    return HttpResponse(status, response.headers, content)


async def _read_body(response: httpx.Response, max_bytes: int) -> bytes:
    assert isinstance(response.stream, AsyncIterable)
    encoding = response.headers.get("content-encoding", "").strip().lower()
    # httpx decompresses each chunk without a size limit, so the raw stream is read.
    decompressor = _create_decompressor() if encoding in ("gzip", "x-gzip", "deflate") else None
    # A large body is spooled to disk, or memory would grow by max_bytes per request in flight.
    with tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES) as body:

        def write_chunk(chunk: bytes) -> None:
            body.write(chunk)
            if body.tell() > max_bytes:
                raise RequestFailure(
                    f"sent more than the limit of {max_bytes // MIB} MiB for one reply"
                )

        async for chunk in response.stream:
            if decompressor is None:
                write_chunk(chunk)
                continue
            while chunk:
                if decompressor.eof:  # A gzip body may have several members.
                    decompressor = _create_decompressor()
                write_chunk(decompressor.decompress(chunk, MIB))
                chunk = decompressor.unused_data or decompressor.unconsumed_tail
        if decompressor is not None and body.tell() and not decompressor.eof:
            raise httpx.ReadError("The compressed body is truncated")
        body.seek(0)
        return body.read()


def _translate_error(error: Exception, request: Request) -> RequestFailure:
    if isinstance(error, httpx.TransportError) and isinstance(error.__cause__, aiohttp.ClientError):
        error = _classify_aiohttp_error(error.__cause__)
    elif isinstance(error, (aiohttp.ClientError, aiohttp.http.HttpProcessingError)):
        error = _classify_aiohttp_error(error)
    detail = str(error)
    match error:
        case httpx.ConnectError() if "[SSL" in detail:
            fix = "For a private certificate authority, set SSL_CERT_FILE to its certificate file."
            return RequestFailure(
                "failed the TLS handshake", detail, fix, is_unsent=True, is_fatal=True
            )
        case httpx.ProxyError():
            summary = "cannot be reached through the proxy"
            fix = "Check HTTPS_PROXY, HTTP_PROXY and NO_PROXY."
            return RequestFailure(summary, detail, fix, is_transient=True, is_unsent=True)
        case httpx.ConnectError() | httpx.ConnectTimeout():
            fix = "Check the URL, and that the server is running."
            return RequestFailure(
                "cannot be reached", detail, fix, is_transient=True, is_unsent=True
            )
        case TimeoutError() if request.timeout:
            summary = f"did not finish its response within {request.timeout:g} s"
            return RequestFailure(summary, fix="Increase timeout=.", is_transient=True)
        case httpx.InvalidURL() | httpx.UnsupportedProtocol() | httpx.LocalProtocolError():
            return RequestFailure("cannot be sent this request", detail, is_fatal=True)
        case httpx.RequestError() | OSError() | zlib.error():
            return RequestFailure("sent an incomplete response", detail, is_transient=True)
    return RequestFailure(f"could not be called: the client raised {type(error).__name__}", detail)


def _classify_aiohttp_error(error: Exception) -> Exception:
    """Return the httpx error that states whether the request was sent.

    httpx-aiohttp reports every lost connection as `ConnectError`, even after a request was sent.
    """
    detail = str(error)
    if isinstance(error, aiohttp.ClientResponseError):  # Its text includes the URL.
        detail = f"{error.status} {error.message}"
    match error:
        case aiohttp.ClientProxyConnectionError() | aiohttp.ClientHttpProxyError():
            return httpx.ProxyError(detail)
        case aiohttp.ClientConnectorError() | aiohttp.ConnectionTimeoutError():
            return httpx.ConnectError(detail)
        case aiohttp.InvalidURL():
            return httpx.InvalidURL(detail)
    return httpx.ReadError(detail)


class _DefaultTransport(httpx.AsyncBaseTransport):
    """One connection pool per origin, with the proxy and certificates from the environment."""

    def __init__(self) -> None:
        self._pools: dict[object, httpx.AsyncBaseTransport] = {}
        scope = run_scope.get()
        if scope is not None and scope.thread_id == threading.get_ident():
            scope.add_close_callback(self.aclose)

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        origin = request.url.scheme, request.url.netloc
        if origin not in self._pools:
            with pause_trial_timer():  # Importing aiohttp and loading certificates are slow.
                self._pools[origin] = _create_pool(request.url)
        return await self._pools[origin].handle_async_request(request)

    async def aclose(self) -> None:
        for pool in self._pools.values():
            await pool.aclose()


def _create_pool(url: httpx.URL) -> httpx.AsyncBaseTransport:
    # With hundreds of requests in flight, httpx's own pool takes many times the CPU of aiohttp's.
    proxy = _find_proxy(url)
    uses_tls = url.scheme == "https" or (proxy is not None and proxy.url.scheme == "https")
    context = _get_ssl_context() if uses_tls else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS, ssl=context),
        cookie_jar=aiohttp.DummyCookieJar(),
        middlewares=[_prevent_resend],
    )
    return AiohttpTransport(verify=context, proxy=proxy, client=session)


async def _prevent_resend(
    request: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """Replace the errors after which aiohttp would repeat a GET, PUT or DELETE by itself."""
    try:
        return await handler(request)
    except aiohttp.ClientConnectorError:
        raise
    except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
        raise httpx.ReadError(str(error)) from None


def _find_proxy(url: httpx.URL) -> httpx.Proxy | None:
    proxies = getproxies()
    proxy_url = proxies.get(url.scheme) or proxies.get("all")
    port = url.port or (443 if url.scheme == "https" else 80)
    if not proxy_url or proxy_bypass(f"{url.host}:{port}"):
        return None
    if "://" not in proxy_url:
        proxy_url = f"http://{proxy_url}"
    if not is_url(proxy_url):
        fix = "Set HTTPS_PROXY or HTTP_PROXY to http://HOST:PORT, or list the host in NO_PROXY."
        raise RequestFailure("is behind a proxy that is not an HTTP proxy", fix=fix, is_fatal=True)
    if scope := run_scope.get():
        for credential in find_request_credentials(proxy_url, {}):
            scope.secrets.add_candidate(credential)
    return httpx.Proxy(proxy_url)


def _get_ssl_context() -> ssl.SSLContext:
    variable = next(filter(os.environ.get, _CA_FILE_VARIABLES), _CA_FILE_VARIABLES[0])
    ca_file, ca_directory = os.environ.get(variable), os.environ.get("SSL_CERT_DIR")
    try:
        return _create_ssl_context(ca_file or None, ca_directory or None)
    except OSError as error:
        fix = f"Set {variable} to a file of PEM certificates."
        raise RequestFailure("cannot be verified", str(error), fix, is_fatal=True) from None


@cache
def _create_ssl_context(ca_file: str | None, ca_directory: str | None) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=ca_file, capath=ca_directory)
    if not (ca_file or ca_directory):
        # Some builds of Python, such as python.org's for macOS, find no system certificates.
        context.load_verify_locations(certifi.where())
    return context
