"""The HTTP client for a model's provider.

OpenAI's and Anthropic's SDKs are built on httpx2, so its defaults give the same proxies and certificates as theirs.
This only adds errors that name the variable at fault. They never quote its value, which may hold a password.
"""

import os
from typing import Any
from urllib.request import getproxies

import httpx2
from socksio import SOCKSError

from keepline.schemas.errors import bad_request

# httpx2 lets the second through when a proxy does not answer in SOCKS5.
FAILURES = (httpx2.HTTPError, SOCKSError)

_OF_CONNECTING = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError, SOCKSError)


def provider_client(**options: Any) -> httpx2.AsyncClient:
    try:
        return httpx2.AsyncClient(**options)
    except (ValueError, httpx2.InvalidURL):
        faulty = [name for name, url in _proxies("http", "https", "all").items() if not _is_proxy(url)]
        if not faulty:
            # httpx2 skips most entries that it cannot read, but not a name in broken Punycode.
            raise bad_request("NO_PROXY has an entry that is not a host's name or address") from None
        raise bad_request(
            f"{' and '.join(faulty)} must be an http://, https://, socks5:// or socks5h:// URL, "
            "with any special character of a password percent-encoded"
        ) from None
    except OSError as error:
        name = "SSL_CERT_FILE" if os.environ.get("SSL_CERT_FILE") else "the system's store"
        raise bad_request(f"cannot read the certificates of {name}: {error.strerror}") from None


def proxy_hint(error: Exception, url: httpx2.URL) -> str:
    """The end of a message about a failure. A proxy that is down looks just like a provider that is."""
    names = [*_proxies(url.scheme, "all")]
    return f" (a proxy is set in {names[0]})" if names and isinstance(error, _OF_CONNECTING) else ""


def _proxies(*schemes: str) -> dict[str, str]:
    """By where each is set, as the user spelled it."""
    urls, found = getproxies(), {}
    for scheme in filter(urls.get, schemes):
        names = (name for name, url in os.environ.items() if (name.lower(), url) == (f"{scheme}_proxy", urls[scheme]))
        found[next(names, f"the system's setting for {scheme}")] = urls[scheme]
    return found


def _is_proxy(url: str) -> bool:
    try:
        httpx2.Proxy(url if "://" in url else f"http://{url}")
    except (ValueError, httpx2.InvalidURL):
        return False
    return True
