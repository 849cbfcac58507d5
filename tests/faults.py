"""Making one call to the file system fail, as a network's disk does now and then."""

import contextlib
import errno
import io
import os
from unittest import mock

import torch

ERRORS = (errno.EIO, errno.ENOMEM, errno.EMFILE, errno.EACCES)


class Faults:
    """Counts the calls on paths that `matters`. Call number `at` fails."""

    def __init__(self, matters, at=None):
        self.matters, self.at, self.calls = matters, at, []

    def meet(self, kind, path):
        if isinstance(path, str | os.PathLike) and self.matters(os.fspath(path)):
            self.calls.append(f"{kind} {os.path.basename(path)}")  # noqa: PTH119
            if len(self.calls) - 1 == self.at:
                code = ERRORS[self.at % len(ERRORS)]
                raise OSError(code, os.strerror(code), os.fspath(path))

    def before(self, kind, function):
        def call(path, *arguments, **options):
            self.meet(kind, path)
            return function(path, *arguments, **options)

        return call

    @contextlib.contextmanager
    def injected(self):
        faults, real_open, load = self, io.open, torch.load

        class File(io.FileIO):
            """Its first read or write can fail, and so can its third."""

            uses = 0

            def use(self, kind):
                self.uses += 1
                if self.uses in (1, 3):
                    faults.meet(kind, self.name)

            def readinto(self, buffer):
                self.use("read")
                return super().readinto(buffer)

            def readall(self):
                self.use("read")
                return super().readall()

            def write(self, content):
                self.use("write")
                return super().write(content)

        def opened(path, mode="r", *arguments, **options):
            self.meet("open", path)
            if mode in ("rb", "wb", "ab") and not isinstance(path, int):
                buffered = io.BufferedReader if mode == "rb" else io.BufferedWriter
                return buffered(File(os.fspath(path), mode))
            return real_open(path, mode, *arguments, **options)

        def loaded(path, **options):
            try:
                self.meet("load", path)
            except OSError:  # torch's reader does not pass the cause on
                raise RuntimeError("PytorchStreamReader failed reading: file read failed") from None
            return load(path, **options)

        names = ("rename", "replace", "link", "unlink", "stat", "listdir", "scandir")
        with (
            mock.patch.multiple(os, **{n: self.before(n, getattr(os, n)) for n in names}),
            mock.patch("io.open", opened),
            mock.patch("builtins.open", opened),
            mock.patch("torch.load", loaded),
        ):
            yield self
