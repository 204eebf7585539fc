"""Download one file that several hosts serve, though they may stall, crawl or break off."""

import hashlib
import math
import sys
import time
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from http.client import HTTPException
from multiprocessing.pool import ThreadPool
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

from cilref.config import digest

_ANSWER = 8.0  # seconds for the hosts to answer at all
_STALL = 20.0  # seconds of silence, after which a connection is made anew
_TRIES, _PAUSE = 4, 2.0  # connections in a row that get no further, and seconds between them
_TRIAL, _CRAWL = 10.0, 300.0  # a host crawls if, at its speed over 10 s, the rest takes 5 minutes


def fetch(urls: Sequence[str], file: Path, md5: str) -> None:
    """Each host in turn and, if all crawl, the fastest to the end. A later call resumes."""
    parts = {url: file.with_name(f"{file.name}.{digest(url)[:8]}.part") for url in urls}
    faults = _unreachable(urls)
    speeds = {url: math.inf for url in urls if url not in faults}  # so untried hosts come first
    while speeds:
        url = max(speeds, key=speeds.__getitem__)
        may_leave = speeds.pop(url) == math.inf and bool(speeds)
        try:
            if (speed := _receive(url, parts[url], may_leave)) is not None:
                speeds[url] = speed
            elif has_sum(parts[url], md5):
                parts[url].replace(file)
                for part in parts.values():
                    part.unlink(missing_ok=True)
                return
            else:
                parts[url].unlink()
                faults[url] = "the file has the wrong checksum"
        except (OSError, HTTPException) as error:
            faults[url] = str(error)
    raise ConnectionError("; ".join(f"{urlsplit(url).netloc}: {faults[url]}" for url in urls))


def has_sum(file: Path, md5: str) -> bool:
    with suppress(FileNotFoundError), file.open("rb") as stream:
        return hashlib.file_digest(stream, "md5").hexdigest() == md5
    return False


def _unreachable(urls: Sequence[str]) -> dict[str, str]:
    """All are asked at once, in threads: a socket's timeout does not cover looking up a name."""
    answers = dict.fromkeys(urls, "no answer")

    def ask(url: str) -> None:
        try:
            urlopen(url, timeout=_ANSWER).close()
            answers[url] = ""
        except (OSError, HTTPException) as error:
            answers[url] = str(error)

    with ThreadPool(len(urls) or 1) as pool:
        pool.map_async(ask, urls).wait(_ANSWER)
    return {url: fault for url, fault in answers.items() if fault}


def _receive(url: str, part: Path, may_leave: bool) -> float | None:
    """Complete `part` and show the progress, or leave a host that crawls and give its speed."""
    since, shown, received = time.monotonic(), -math.inf, 0
    with closing(_blocks(url, part)) as blocks:
        try:
            for length, have, total in blocks:
                now, received = time.monotonic(), received + length
                speed = received / max(now - since, 1e-3)
                if now - shown >= 1 or have == total:
                    amount = f"{have / 1e6:.1f}" + (f" of {total / 1e6:.1f}" if total else "")
                    line = f"{urlsplit(url).netloc}: {amount} MB, {speed / 1e3:.0f} kB/s"
                    print(f"\r{line:60}", end="", file=sys.stderr, flush=True)
                    shown = now
                if now - since >= _TRIAL:
                    if may_leave and total - have > speed * _CRAWL:
                        return speed
                    since, received = now, 0
        finally:
            print(file=sys.stderr)
    return None


def _blocks(url: str, part: Path) -> Generator[tuple[int, int, int], None, None]:
    """Append to `part`. After each block: its length, the part's, and the file's (0: unknown)."""
    failures = furthest = 0
    while True:
        # From the last byte held, because a host refuses a range that starts at the file's end.
        have = max(part.stat().st_size - 1, 0) if part.exists() else 0
        try:
            request = Request(url, headers={"Range": f"bytes={have}-"})
            with urlopen(request, timeout=_STALL) as response, part.open("ab") as stream:
                have = stream.truncate(have if response.status == 206 else 0)
                total = have + response.length if response.length else 0
                yield 0, have, total
                while block := response.read1(2**16):
                    have += stream.write(block)
                    yield len(block), have, total
            if have < total:
                raise ConnectionError("the connection was cut")
            return
        except (OSError, HTTPException):
            failures, furthest = 1 if have > furthest else failures + 1, max(have, furthest)
            if failures == _TRIES:
                raise
            time.sleep(_PAUSE)
