"""Redraw each page's picture from the first plot of its own examples."""

import contextlib
import re
import sys
import tempfile
from pathlib import Path

from matplotlib import pyplot

IMAGES = Path(__file__).resolve().parent

for name in sys.argv[1:] or [page.stem for page in IMAGES.parent.glob("*.md")]:
    text, namespace = (IMAGES.parent / f"{name}.md").read_text(encoding="utf-8"), {}
    if f"images/{name}.png" not in text:
        continue
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for code in re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
            exec(code, namespace)
            if pyplot.get_fignums():
                pyplot.savefig(IMAGES / f"{name}.png", dpi=90)
                pyplot.close("all")
                break
