"""Damaging files at random, and holding their parsers to a cap on time and memory."""

import functools
import resource
import signal

from hypothesis import strategies as st

from benchmarks.measure import process_mb

CPU_SECONDS, MEGABYTES = 5, 1000
_TRICKY = [
    b"\xff" * 4,
    b"\xff\xff\xff\x7f",
    b"9" * 30,
    b"-1",
    b"1e99",
    b'"',
    b",",
    b"\n",
    b" " * 9999,
]


def _apply(edits, content):
    for where, cut, junk in edits:
        at = where % (len(content) + 1)
        content = content[:at] + junk + content[at + (len(junk) if cut is None else cut) :]
    return content


_edit = st.tuples(
    st.integers(0, 2000),
    st.none() | st.integers(0, 9) | st.just(10**9),
    st.binary(max_size=4) | st.sampled_from(_TRICKY),
)
mutations = st.lists(_edit, min_size=1, max_size=3).map(lambda e: functools.partial(_apply, e))
"""Functions from a file's bytes to the same with some overwritten, added or cut."""


class OverTime(BaseException):
    """Not an Exception, which a parser might take for damage."""


def _ring(*_):
    raise OverTime


def capped(test):
    """Each example may take CPU_SECONDS of computing, and MEGABYTES more than is in use."""

    @functools.wraps(test)
    def within_caps(*arguments, **named):
        before = resource.getrlimit(resource.RLIMIT_DATA)
        handler = signal.signal(signal.SIGVTALRM, _ring)
        limit = int((process_mb("VmData") + MEGABYTES) * 1e6)
        resource.setrlimit(resource.RLIMIT_DATA, (limit, before[1]))
        signal.setitimer(signal.ITIMER_VIRTUAL, CPU_SECONDS)
        try:
            test(*arguments, **named)
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            resource.setrlimit(resource.RLIMIT_DATA, before)
            signal.signal(signal.SIGVTALRM, handler)

    return within_caps
