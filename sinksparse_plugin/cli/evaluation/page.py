"""An evaluation as one HTML page that needs no other file."""

import base64
import mimetypes
from pathlib import Path
from typing import Any

import jinja2


def render_page(results: dict[str, Any], folder: Path) -> str:
    """`results` names each sample's files, relative to `folder`."""

    def inline(name: str) -> str:
        return f"data:{mimetypes.guess_type(name)[0]};base64,{base64.b64encode((folder / name).read_bytes()).decode()}"

    template = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    return jinja2.Environment(autoescape=True, trim_blocks=True).from_string(template).render(**results, inline=inline)
