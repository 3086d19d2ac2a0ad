"""Reading a page, as written or as Chromium has built it."""

import json
import os
import shutil
import subprocess
from html.parser import HTMLParser

from tests.support.helpers import missing_service

_VOID = ("meta", "img")
_OFF_THE_NETWORK = (
    *("--disable-quic", "--no-first-run", "--disable-background-networking", "--disable-component-update"),
    *("--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"),
)


class Page(HTMLParser):
    """`text[id]` is the text in an element; a chart's id is `figure:NAME`."""

    def __init__(self, html):
        super().__init__()
        self.elements, self.text, self.curves, self._open = [], {}, {}, []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.elements.append((tag, attributes))
        name = f"figure:{attributes['data-metric']}" if tag == "figure" else attributes.get("id", tag)
        if tag == "path" and "-curve-" in self._open[-1]:
            figure = next(name for name in self._open if name.startswith("figure:")).removeprefix("figure:")
            self.curves.setdefault(figure, []).append(attributes["d"].count("L") + attributes["d"].count("M"))
        if tag not in _VOID:
            self._open.append(name)

    def handle_endtag(self, tag):
        self._open.pop()

    def handle_data(self, data):
        for name in set(self._open):
            self.text[name] = self.text.get(name, "") + data

    def words(self, name):
        return " ".join(self.text[name].split())


def page_at(path):
    return Page(path.read_text().replace("</td>", " </td>").replace("</th>", " </th>").replace("</dt>", " </dt>"))


def in_chromium(path, scratch):
    """The page's DOM once it has loaded, a screenshot's path, and the URLs that the page asked for."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        missing_service("chromium is not installed; see .ci/services")
    options = ["--headless", "--disable-gpu", *_OFF_THE_NETWORK, f"--user-data-dir={scratch / 'profile'}"]
    options += ["--no-sandbox"] if os.geteuid() == 0 else []
    options += [f"--screenshot={scratch / 'page.png'}", "--window-size=1200,900", f"--log-net-log={scratch / 'net'}"]
    done = subprocess.run([chromium, *options, "--dump-dom", path.as_uri()], capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr
    lines = (scratch / "net").read_text().splitlines()
    events = [json.loads(line.rstrip("],")) for line in lines if line.startswith('{"params"') and '"url"' in line]
    return Page(done.stdout.decode()), scratch / "page.png", {event["params"].get("url") for event in events}
