"""A prepared folder, as commit 383a8c7 wrote it. Never write it again."""

import shutil

from tests.test_formats import STORED

from .conftest import evaluate_here
from .test_prepare import prepare_here


def test_a_stored_folder_is_scored_and_its_records_spare_the_work(
    square_detector, tmp_path, caplog
):
    out = shutil.copytree(STORED / "deepfake/prepared", tmp_path / "crops")
    prepare_here(STORED / "deepfake/videos", out, "--frames", 2)
    assert "Videos: 2 unchanged" in caplog.text
    metrics, rows = evaluate_here(STORED / "deepfake/last.pt", tmp_path, "--data", out)
    assert [(row["video"], row["label"]) for row in rows] == [("fake/a_b", "1"), ("real/a", "0")]
    assert (metrics["crop_size"], metrics["crop_frames"], metrics["count"]) == (64, 2, 4)
