"""Reading a report, with or without a browser."""

import html
import json
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

# Queries the rendered DOM from a separate page, since the report's security policy blocks scripts.
_INSPECTOR = """<iframe src="report.html" width="1000" height="800" onload="
  const page = this.contentDocument;
  document.body.textContent = JSON.stringify({
    text: page.body.innerText,
    tags: [...new Set([...page.querySelectorAll('*')].map(node => node.localName))],
    links: [...page.querySelectorAll('[src], [href]')].map(n => (n.src || n.href).slice(0, 11)),
    widths: [...page.images].map(image => image.naturalWidth),
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
  })"></iframe>"""
_ALLOWED_TAGS = {
    *("html", "head", "meta", "title", "style", "body", "header", "section", "div", "p", "pre"),
    *("h1", "h2", "dl", "dt", "dd", "figure", "figcaption", "img", "details", "summary"),
    *("table", "tbody", "tr", "th", "td", "ul", "li"),
}


def read_report_text(run_dir):
    """Return a report's text without a browser. Table cells are separated by tabs."""
    body = (run_dir / "report.html").read_text("utf-8").partition("<body>")[2]
    body = re.sub("<details>.*</details>", "", body, flags=re.DOTALL)
    return html.unescape(re.sub("<[^>]*>", "", re.sub("</t[dh]>", "\t", body)))


def open_report(run_dir):
    """Render a copy of `report.html` offline in Chromium, check its layout, and return its text."""
    browser = next(filter(shutil.which, ("chromium", "chromium-browser", "google-chrome")), None)
    if browser is None:
        pytest.skip("Chromium is not installed")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        shutil.copy(run_dir / "report.html", directory)
        Path(directory, "inspector.html").write_text(_INSPECTOR)
        flags = ["--headless", "--no-sandbox", "--allow-file-access-from-files", "--dump-dom"]
        flags += ["--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server"]
        url = Path(directory, "inspector.html").as_uri()
        command = [browser, *flags, f"--user-data-dir={directory}/profile", url]
        dom = subprocess.run(command, capture_output=True, timeout=180, check=True).stdout
    page = json.loads(html.unescape(re.search("<body>(.*)</body>", dom.decode(), re.DOTALL)[1]))
    assert set(page["tags"]) <= _ALLOWED_TAGS
    assert set(page["links"]) == {"data:image/"}
    assert len(page["widths"]) == len(list((run_dir / "figures").glob("*.svg")))
    assert min(page["widths"]) > 100
    assert page["overflow"] == 0
    return page["text"]
