"""Parsing HTML pages, and opening them in headless Chromium."""

import json
import os
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

CHROMIUM_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)


class ParsedPage(HTMLParser):
    """The elements and text nodes of an HTML page."""

    def __init__(self, html):
        super().__init__()
        self.elements, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text.strip())

    @property
    def sources(self):
        """The `src` attribute of every element that has one."""
        return [attributes["src"] for _, attributes in self.elements if "src" in attributes]

    @property
    def logged_values(self):
        """The values that the test's script passed to `logValue`."""
        return [json.loads(attributes["value"]) for tag, attributes in self.elements if tag == "data"]

    @property
    def overflowing_table_count(self):
        """The number of tables that are wider than their container."""
        return sum("overflowing" in attributes for _, attributes in self.elements)


# Marks every table that is wider than its container, and defines helpers for the test's script.
INSTRUMENTATION = """<script nonce="m">for (const box of document.querySelectorAll(".table .sideways"))
    if (box.scrollWidth > box.clientWidth) box.setAttribute("overflowing", "");
const $ = (selector) => document.querySelector(selector), $$ = (selector) => [...document.querySelectorAll(selector)];
const logValue = (value) => document.body.appendChild(document.createElement("data")).value = JSON.stringify(value);
%s</script>"""


def open_in_chromium(page, temporary_directory, script="", size=(1280, 4000)):
    """Return the DOM and a screenshot of `page`, opened as a copy so that it cannot use neighbouring files.

    `script` runs after the page's own, and the values it passes to `logValue` become `ParsedPage.logged_values`.
    """
    chromium = shutil.which("chromium") or pytest.skip("chromium is not on PATH")
    copy, screenshot = temporary_directory / "standalone.html", temporary_directory / "screenshot.png"
    html = page.read_text("utf-8").replace("<details>", "<details open>")
    copy.write_text(html.replace("script-src ", "script-src 'nonce-m' ") + INSTRUMENTATION % script, "utf-8")
    sandbox = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    options = [f"--user-data-dir={temporary_directory / 'profile'}", f"--screenshot={screenshot}", "--dump-dom"]
    options.append("--window-size={},{}".format(*size))
    command = [chromium, *CHROMIUM_FLAGS.split(), *sandbox, *options, copy.as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=120).stdout
    return ParsedPage(dom), Image.open(screenshot).convert("RGB")


def count_hue_pixels(image, colour):
    """Count the pixels of `image` that have the hue of `colour`, over any shade of grey."""
    tints, tint = (values - values.mean(axis=-1, keepdims=True) for values in (np.asarray(image), np.array(colour)))
    strengths = np.linalg.norm(tints, axis=-1)
    return int(np.sum((strengths > 30) & (tints @ tint > 0.99 * strengths * np.linalg.norm(tint))))
