"""One self-contained HTML page of tables and a plot."""

import base64
import html
from collections.abc import Sequence

from ..base.tables import Table, escaped, printable

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2128; background: #fff;
       max-width: 62rem; margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.5rem; }
h1, p { overflow-wrap: anywhere; }
img { display: block; width: 100%; max-width: 52rem; }
section { margin: 2rem 0; }
table { display: block; overflow-x: auto; border-collapse: collapse; margin: 0.5rem 0;
        font-variant-numeric: tabular-nums; }
th, td { padding: 0.25rem 0.7rem; vertical-align: top; border-bottom: 1px solid #e3e7ec; }
th { border-bottom: 2px solid #8a939e; white-space: nowrap; }
td[style*="right"] { white-space: nowrap; }
p { margin: 0.2rem 0; }
.note, footer { color: #515b66; font-size: 0.9rem; }
"""
# The page needs no script and no request, so the browser is told to allow none.
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def html_page(
    title: str,
    sentences: Sequence[str],
    tables: Sequence[Table],
    plot_svg: bytes,
    plot_text: str,
    footer: str,
) -> str:
    """The sentences, the plot, then the tables."""
    source = f"data:image/svg+xml;base64,{base64.b64encode(plot_svg).decode()}"
    opening = "".join(f"<p>{escaped(sentence)}</p>" for sentence in sentences)
    image = f'<img src="{source}" alt="{html.escape(printable(plot_text))}">'
    parts = (opening + image, *(table._repr_html_() for table in tables))
    sections = "\n".join(f"<section>{part}</section>" for part in parts)
    return f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<title>{html.escape(printable(title))}</title>
<style>{_STYLE}</style>
</head>
<body>
<h1>{escaped(printable(title))}</h1>
{sections}
<footer>{escaped(footer)}</footer>
</body>
</html>
"""
