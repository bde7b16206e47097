"""Self-contained HTML pages. Jinja escapes every value, so names from users' files cannot inject markup."""

import base64
import hashlib
from datetime import date
from functools import cache
from importlib.metadata import version
from pathlib import Path

import jinja2

from nnunetv2_transrender.reports import numbers
from nnunetv2_transrender.reports.figures import encode_data_uri

PAGE_NAME = "report.html"


def write_page(path: Path, template: str, **context: object) -> None:
    """Render templates/`template` with `context` to `path`. Streaming keeps one figure at a time in memory."""
    stream = _get_jinja_environment().get_template(template).stream(context, today=date.today())
    stream.dump(str(path), encoding="utf-8", errors="backslashreplace")


@cache
def _get_jinja_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("nnunetv2_transrender.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"data_uri": encode_data_uri, "sha256": _hash_script}
    environment.globals |= {"count": numbers.format_count, "version": version("nnunetv2-transrender")}
    return environment


def _hash_script(script: str) -> str:
    """Return the base64 SHA-256 digest by which the Content-Security-Policy allows `script` and no other."""
    return base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
