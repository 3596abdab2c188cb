"""The frame of every HTML page. A page loads nothing and runs no script, and all its text is `escaped`."""

import html

from ampbridge.spec.checks import printable

_STYLE = """
:root { color-scheme: light dark; --ink: #1c2230; --soft: #5b6475; --line: #dde1e8; --paper: #fff;
  --a: #1f6fd0; --b: #d9730d; --good: #1a7f4b; --bad: #c5283d }
@media (prefers-color-scheme: dark) { :root { --ink: #e6e9ef; --soft: #9aa3b4; --line: #333a47;
  --paper: #14171d; --a: #69a9f5; --b: #f2a04d; --good: #4cc38a; --bad: #f2707f } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper);
  max-width: 900px; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.4rem } h2 { font-size: 1.1rem; margin: 0 } h3 { font-size: 1rem; margin: 1.4rem 0 .2rem }
p { margin: .3rem 0 } ul, small { color: var(--soft) } small { font-weight: 400; margin-left: .5rem }
details { border-top: 1px solid var(--line); padding: .5rem 0 } summary { cursor: pointer }
.verdict { border-left: 4px solid var(--good); padding: .3rem 1rem; margin: 1rem 0 }
.verdict.differs { border-color: var(--bad) } summary.differs { color: var(--bad) }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .2rem .6rem .2rem 0; border-bottom: 1px solid var(--line) }
tr.first { font-weight: 700; color: var(--bad) }
"""


def escaped(text: object) -> str:
    return html.escape(printable(text))


def document(title: str, body: str, style: str) -> str:
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">\n'
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n"
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{escaped(title)}</title><style>{_STYLE}{style}</style></head>\n"
        f"<body><h1>{escaped(title)}</h1>\n{body}\n</body></html>\n"
    )
