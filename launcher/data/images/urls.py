"""Download a picture from an HTTP or HTTPS URL."""

import re
import time

from launcher.data.files.limits import BadRecord

MAX_IMAGE_BYTES = 256 * 2**20
TOO_MANY_BYTES = f"its file is over the limit of {MAX_IMAGE_BYTES // 2**20} MiB. Scale it down"
_TIMEOUT_SECONDS = 30
_RETRY_WAITS_SECONDS = (0.5, 2.0)
_TEMPORARY_STATUSES = (408, 429, 500, 502, 503, 504)


def is_url(source: str) -> bool:
    return source[:8].lower().startswith(("http://", "https://"))


def without_secrets(location: str) -> str:
    """Return a picture's location for a message. A URL loses its password and its query, which may be a signature."""
    return (re.sub(r"(?<=://)[^/]*@|[?#].*", "", location) if is_url(location) else location)[:300]


def _get(url: str) -> bytes:
    from urllib.parse import quote
    from urllib.request import Request, urlopen

    request = Request(quote(url, safe="%/:=&?~#+!$,;'@()*[]"), headers={"User-Agent": "hyperlaunch"})
    with urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
        declared = int(response.headers.get("Content-Length") or 0)
        content = b"" if declared > MAX_IMAGE_BYTES else response.read(MAX_IMAGE_BYTES + 1)
    if max(declared, len(content)) > MAX_IMAGE_BYTES:
        raise BadRecord(TOO_MANY_BYTES)
    if len(content) < declared:
        raise ConnectionError("the answer was cut short")
    return bytes(content)


def download(url: str) -> bytes:
    """Return what a URL serves. A lost connection or a busy server is tried again."""
    from http.client import HTTPException, InvalidURL
    from urllib.error import HTTPError

    waits = list(_RETRY_WAITS_SECONDS)
    while True:
        try:
            return _get(url)
        except BadRecord:
            raise
        except (InvalidURL, ValueError):  # Their messages quote the URL.
            raise BadRecord("it is not a valid URL") from None
        except (OSError, HTTPException) as error:
            if not waits or (isinstance(error, HTTPError) and error.code not in _TEMPORARY_STATUSES):
                raise BadRecord(f"it cannot be downloaded: {error}") from None
        time.sleep(waits.pop(0))
