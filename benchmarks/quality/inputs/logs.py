"""Regular expressions, an empty line, and a log to search with them."""

from .prose import Prose

WEB_SERVER_PATTERNS = r"""
^(\S+) \S+ (\S+) \[([^\]]+)\] "(GET|POST|PUT) ([^ ?"]+)[^"]*" (\d{3}) (\d+)
\b(?:\d{1,3}\.){3}\d{1,3}\b
[?&]([a-z_]+)=([^& "]*)
(?i)(?:bot|spider|crawler)[/ ]v?\d+
https?://([\w.-]+)(/[^\s"]*)?
\.(?:png|css|js)\b.*? [45]\d\d
[a-z.]+@[a-z]+\.\w+
"""
SERVICE_PATTERNS = r"""
^(\d{4})-(\d\d)-(\d\d)T([\d:]+)Z (\w+) +([a-z-]+)\[(\d+)\]
(?:ERROR|WARN) .*?(?:refused|timed out|denied)
\b(\w+)=("[^"]*"|\S+)
(?i)user ([a-z]+(?:\.[a-z]+)*)@
\b[0-9a-f]{8}-[0-9a-f]{4}\b
(?:/[a-z]+){2,}\.\w+
took (\d+(?:\.\d+)?) ?(ms|s)$
"""


def _request(r: Prose) -> str:
    path = r.words(1, 4, "/") + r.choice(("", "", ".html", ".png", ".css", ".js"))
    query = "&".join(f"{r.word()}={r.popular(9999)}" for _ in range(r.popular(4) - 1))
    request = f"{r.choice(('GET', 'GET', 'GET', 'POST', 'HEAD'))} /{path}{query and '?'}{query}"
    agent = r.choice(
        ("Mozilla/5.0 (X11; Linux x86_64)", "curl/8.5", f"{r.word()}Bot/2 ({r.email()})")
    )
    return (
        f'{r.address()} - {r.choice(("-", r.word()))} [{r.date()}:{r.clock()}] "{request} HTTP/1.1"'
        f' {r.choice((200, 200, 200, 304, 404, 500))} {r.popular(90000)} "{r.url()}" "{agent}"'
    )


def _event(r: Prose) -> str:
    message = r.choice(
        (
            f"connection to {r.address()} {r.choice(('refused', 'timed out', 'open'))}",
            f"User {r.email()} signed in session={r.getrandbits(32):08x}-{r.getrandbits(16):04x}",
            f"reading /{r.words(2, 5, '/')}.conf took {r.popular(9000) / 10} ms",
            f'{r.sentence()} {r.word()}="{r.words(1, 4)}" retries={r.popular(5)}',
        )
    )
    level = r.choice(("INFO", "INFO", "INFO", "DEBUG", "WARN", "ERROR"))
    return f"{r.date()}T{r.clock()}Z {level:5} {r.words(1, 2, '-')}[{r.popular(30000)}]: {message}"


def web_server() -> str:
    """An access log."""
    r = Prose("web server")
    return "\n".join([WEB_SERVER_PATTERNS.lstrip(), *(_request(r) for _ in range(4000)), ""])


def services() -> str:
    """A system log."""
    r = Prose("services")
    return "\n".join([SERVICE_PATTERNS.lstrip(), *(_event(r) for _ in range(6000)), ""])
