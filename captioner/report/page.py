"""Combines a report's data, stylesheet and script into one HTML document."""

import base64
import hashlib
import json
from importlib.resources import files
from string import Template
from typing import Any


def render_page(content: dict[str, Any]) -> str:
    """Return the HTML for `content`. Its content security policy blocks all requests, and all scripts but script.js."""
    template, style, script = (
        (files(__package__) / name).read_text(encoding="utf-8") for name in ("page.html", "style.css", "script.js")
    )
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    # "<" is escaped, so that a caption cannot close the script element.
    data = json.dumps(content, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    return Template(template).substitute(style=style, script=script, script_hash=f"sha256-{script_hash}", content=data)
