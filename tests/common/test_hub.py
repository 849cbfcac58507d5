"""hf:// addresses, and the hub's refusals. The hub is a mock on loopback."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from unittest import mock

import pytest

from common.checkpoint import locate_weights
from common.errors import UserError
from tests.processes import run_fresh


@pytest.mark.parametrize(
    ("address", "kind", "revision"),
    [
        ("lab/net/v/a.pt", None, None),
        ("models/lab/net@v1/v/a.pt", "model", "v1"),
        ("datasets/lab/net/v/a.pt", "dataset", None),
        ("lab/net@refs/pr/1/v/a.pt", None, "refs/pr/1"),
        ("lab/net@refs%2Fpr%2F1/v/a.pt", None, "refs/pr/1"),
    ],
)
def test_an_address_is_read_as_the_hub_reads_it(address, kind, revision):
    with mock.patch("huggingface_hub.hf_hub_download", return_value="a.pt") as download:
        locate_weights(Path(f"hf://{address}"))
    download.assert_called_once_with("lab/net", "v/a.pt", repo_type=kind, revision=revision)


@pytest.mark.parametrize("address", ["lab/net", "models/lab/net", "lab/net@refs/pr/1"])
def test_an_address_without_a_file_is_refused(address):
    with mock.patch("huggingface_hub.hf_hub_download"), pytest.raises(UserError, match="no file"):
        locate_weights(Path(f"hf://{address}"))


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        is_gated = "gated" in self.path
        self.send_response(401 if is_gated else 404)
        self.send_header("X-Error-Code", "GatedRepo" if is_gated else "RevisionNotFound")
        self.send_header("X-Request-Id", "0" * 70)
        if is_gated:
            self.send_header("X-Error-Message", "Access is restricted. Please log in.")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD


ASK = """
import pathlib
from huggingface_hub import constants
from common.checkpoint import locate_weights
for name in ("gated", "open@nothing", "offline"):
    constants.HF_HUB_OFFLINE = name == "offline"
    try:
        locate_weights(pathlib.Path(f"hf://lab/{name}/a.pt"))
    except Exception as error:
        print(error)
"""


def test_a_refusal_keeps_its_cause_and_its_advice(tmp_path):
    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            **dict.fromkeys(("HF_HOME", "HF_HUB_CACHE"), str(tmp_path)),
            **dict.fromkeys(("NO_PROXY", "no_proxy"), "127.0.0.1"),
            **dict.fromkeys(("HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_IMPLICIT_TOKEN"), "1"),
        }
        said = run_fresh("-c", ASK, env=env)
        hub.shutdown()
    gated, revision, offline = (line for line in said.splitlines() if line.startswith("Cannot get"))
    assert "Please log in" in gated and "Request ID" not in gated
    assert "Revision Not Found" in revision
    assert "HF_HUB_OFFLINE is set" in offline
