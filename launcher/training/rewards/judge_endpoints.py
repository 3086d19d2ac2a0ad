"""Sends one request to a judge: to an OpenAI-compatible endpoint, or through Bedrock's Converse API."""

import base64
import json
import os
import time
from abc import ABC, abstractmethod
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit
from urllib.request import getproxies, proxy_bypass

import urllib3
from urllib3 import BaseHTTPResponse

from launcher.data.images.thumbnails import scaled_jpeg
from launcher.recipe.schema.techniques.judge import BEDROCK, JUDGE_KEY, Judge
from launcher.recipe.secrets import reveal
from launcher.support.aws import aws_client
from launcher.support.errors import Refusal
from launcher.support.logs import redact, register_secret, warn_once
from launcher.training.rewards.rubric import JudgePrompt

_MAX_REPLY_BYTES = 2**22
_MAX_REDIRECTS = 10
_MAX_IMAGE_SIDE = 1536  # Pixels. As a JPEG, that is well within the 3.75 MB that Bedrock takes.
# The parameters that reasoning models reject, each with the word that the error then contains.
_REJECTION_WORDS = {"max_tokens": "max_completion_tokens", "temperature": "temperature"}


class RequestFailed(Exception):
    """The judge gave no reply. `status` is None if there was no HTTP error."""

    def __init__(self, message: str, status: int | None = None, response: BaseHTTPResponse | None = None) -> None:
        super().__init__(redact(message))
        self.retryable = status is None or status in (408, 409, 424, 429) or status >= 500
        self.response = response
        self.rejected_parameters = {
            parameter for parameter, word in _REJECTION_WORDS.items() if status == 400 and word in message
        }


def _pool_for(url: str) -> urllib3.PoolManager:
    """Return a pool that uses the environment's proxy for this URL, if it has one. urllib3 does not look there."""
    target = urlsplit(url)
    proxy = getproxies().get(target.scheme)
    if not proxy or proxy_bypass(target.netloc):
        return urllib3.PoolManager()
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    login = urlsplit(proxy).netloc.rpartition("@")[0]
    return urllib3.ProxyManager(proxy, proxy_headers=urllib3.make_headers(proxy_basic_auth=unquote(login) or None))


def _read_body(response: BaseHTTPResponse, deadline: float) -> bytes:
    """Return the body of a successful response. A socket's time-out alone would let it trickle for ever."""
    if response.status >= 300:
        try:
            excerpt = redact(response.read1(4096).decode(errors="replace"))[:400]
        except (OSError, urllib3.exceptions.HTTPError):
            excerpt = ""
        hint = f" Is {JUDGE_KEY} set and right?" if response.status in (401, 403) else ""
        raise RequestFailed(f"HTTP {response.status}: {excerpt}{hint}", response.status, response)
    body = b""
    while piece := response.read1(2**16):
        body += piece
        if time.monotonic() > deadline or len(body) > _MAX_REPLY_BYTES:
            raise TimeoutError("the reply does not end")
    return body


def _post(url: str, payload: dict[str, Any], headers: dict[str, str], timeout: float) -> bytes:
    """Post JSON and return the response's body. A redirect is followed by a GET, with neither key nor payload."""
    deadline = time.monotonic() + timeout
    request: dict[str, Any] = {"method": "POST", "body": json.dumps(payload).encode(), "headers": headers}
    options: dict[str, Any] = {"timeout": timeout, "retries": False, "redirect": False, "preload_content": False}
    redirects_left = _MAX_REDIRECTS
    try:
        while True:
            with _pool_for(url) as pool, pool.urlopen(url=url, **request, **options) as response:
                location = response.get_redirect_location()
                wants_payload = response.status in (307, 308) and request["method"] == "POST"
                if not location or wants_payload or not redirects_left:
                    return _read_body(response, deadline)
            url = urljoin(url, location)
            request = {"method": "GET"}
            redirects_left -= 1
    except (OSError, urllib3.exceptions.HTTPError) as error:
        raise RequestFailed(f"no reply from {urlsplit(url).netloc}: {error}") from None


def _jpeg(digest: str) -> bytes:
    """Return a picture as the policy saw it, upright and in RGB, in a format that every API takes."""
    return scaled_jpeg(digest, _MAX_IMAGE_SIDE, quality=90)


def _openai_content(prompt: JudgePrompt) -> str | list[dict[str, Any]]:
    if not prompt.images:
        return prompt.user
    urls = (f"data:image/jpeg;base64,{base64.b64encode(_jpeg(digest)).decode()}" for digest in prompt.images)
    return [*({"type": "image_url", "image_url": {"url": url}} for url in urls), {"type": "text", "text": prompt.user}]


def _mark_truncated(text: str, settings: Judge) -> str:
    """Add a last line that cannot be read as a score, because `Score: 1` may be the start of `Score: 10`."""
    return f"{text}\n[cut at {settings.key}.max_tokens]"


class Endpoint(ABC):
    """A judge's API. It learns which parameters the model rejects from the errors, since a name does not tell."""

    def __init__(self, settings: Judge) -> None:
        self._settings = settings
        self._rejected: set[str] = set()

    @abstractmethod
    def _send(self, prompt: JudgePrompt, temperature: float, without: set[str]) -> str:
        """Make one request without the named parameters, and return the reply's text."""

    def complete(self, prompt: JudgePrompt, temperature: float) -> str:
        """Return the judge's reply. A parameter is left out of later requests only once that has helped."""
        rejected = set(self._rejected)
        while True:
            try:
                reply = self._send(prompt, temperature, without=rejected)
                break
            except RequestFailed as error:
                if error.rejected_parameters <= rejected:
                    raise
                rejected |= error.rejected_parameters
        self._rejected |= rejected
        if "temperature" in rejected:
            warn_once(f"The judge {self._settings.model} takes no temperature, so its scores may vary between runs.")
        return reply


class OpenAiEndpoint(Endpoint):
    def __init__(self, settings: Judge, url: str) -> None:
        super().__init__(settings)
        base, separator, query = reveal(url).partition("?")
        self._url = f"{base.rstrip('/').removesuffix('/chat/completions')}/chat/completions{separator}{query}"
        self._headers = {"Content-Type": "application/json"}
        if key := os.environ.get(JUDGE_KEY, "").strip():
            register_secret(key)
            self._headers["Authorization"] = f"Bearer {key}"

    def _send(self, prompt: JudgePrompt, temperature: float, without: set[str]) -> str:
        # max_tokens is tried first, because some servers would ignore the newer name and set no limit.
        limit = "max_completion_tokens" if "max_tokens" in without else "max_tokens"
        payload: dict[str, Any] = {
            "model": self._settings.model,
            "messages": [
                {"role": "system", "content": prompt.system},
                {"role": "user", "content": _openai_content(prompt)},
            ],
            limit: self._settings.max_tokens,
        }
        if "temperature" not in without:
            payload["temperature"] = temperature
        body = _post(self._url, payload, self._headers, self._settings.timeout_seconds)
        try:
            choice = json.loads(body)["choices"][0]
            text = str(choice["message"]["content"])
        except (ValueError, LookupError, TypeError):
            raise RequestFailed(f"the reply is no chat completion: {body[:80]!r}") from None
        return _mark_truncated(text, self._settings) if choice.get("finish_reason") == "length" else text


class BedrockEndpoint(Endpoint):
    def __init__(self, settings: Judge) -> None:
        from botocore.exceptions import NoRegionError

        super().__init__(settings)
        try:
            self._client = aws_client(
                "bedrock-runtime",
                connect_timeout=settings.timeout_seconds,
                read_timeout=settings.timeout_seconds,
                retries={"mode": "standard", "total_max_attempts": 1},  # The caller retries.
                max_pool_connections=settings.concurrency,
            )
        except NoRegionError as error:
            raise Refusal("bedrock-runtime needs a region. Add env_vars.AWS_DEFAULT_REGION=REGION.") from error

    def _send(self, prompt: JudgePrompt, temperature: float, without: set[str]) -> str:
        from botocore.exceptions import BotoCoreError, ClientError

        inference: dict[str, float] = {"maxTokens": self._settings.max_tokens}
        if "temperature" not in without:
            inference["temperature"] = temperature
        images = [{"image": {"format": "jpeg", "source": {"bytes": _jpeg(digest)}}} for digest in prompt.images]
        try:
            reply = self._client.converse(
                modelId=(self._settings.model or "").removeprefix(BEDROCK),
                system=[{"text": prompt.system}],
                messages=[{"role": "user", "content": [*images, {"text": prompt.user}]}],
                inferenceConfig=inference,
            )
        except ClientError as error:
            raise RequestFailed(str(error), error.response["ResponseMetadata"].get("HTTPStatusCode")) from None
        except BotoCoreError as error:
            raise RequestFailed(str(error)) from None
        blocks = reply.get("output", {}).get("message", {}).get("content", [])
        text = "".join(block.get("text", "") for block in blocks)
        return _mark_truncated(text, self._settings) if reply.get("stopReason") == "max_tokens" else text
