import pytest
import torch
from torch import nn

from common.checkpoint import read_torch_file
from common.errors import UserError
from common.scripts.export import Exportable, write_export
from common.scripts.options import ExportOptions

from .toy import Config


def exportable(model, **more):
    scaling = {"shape": (3,), "mean": [0.0] * 3, "std": [1.0] * 3}
    return Exportable(model=model, cfg=Config(), preprocessing={}, output="y", **scaling, **more)


def test_a_file_that_fails_its_check_replaces_nothing(tmp_path):
    (out := tmp_path / "net.onnx").write_text("the one before")
    with pytest.raises(UserError, match=r"differs from torch's.*net\.onnx is not written"):
        write_export(exportable(nn.Linear(3, 2), traceable=nn.Linear(3, 2)), out)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["the one before"]


def test_a_truncated_export_is_named(tmp_path):
    write_export(exportable(model := nn.Linear(3, 2)), out := tmp_path / "net.SafeTensors")
    assert torch.equal(read_torch_file(out)["model"]["weight"], model.weight)
    out.write_bytes(out.read_bytes()[:-5])
    with pytest.raises(UserError, match=r"net\.SafeTensors is truncated"):
        read_torch_file(out)


@pytest.mark.parametrize(("out", "message"), [("a.pt", "names no format"), ("a.onnx", "itself")])
def test_a_wrong_target_is_refused(tmp_path, out, message):
    with pytest.raises(UserError, match=message):
        ExportOptions(checkpoint=tmp_path / "a.onnx", out=tmp_path / out)
