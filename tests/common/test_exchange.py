import pytest

from tests.processes import ROOT, checkpoint, run, summary

from .exchange_checks import CHECKS


def test_the_exchange_holds_on_three_ranks(tmp_path):
    output = run("-m", "tests.common.exchange_checks", tmp_path, ranks=3, timeout=200)
    assert output.count(" holds on rank") == 3 * len(CHECKS)
    assert "Warning" not in output


def test_one_ranks_signal_stops_all_a_step_later(tmp_path):
    run("-m", "tests.common.toy", "--out", tmp_path, "--signal-at", 4, ranks=2)
    assert (summary(tmp_path)["status"], checkpoint(tmp_path)["step"]) == ("interrupted", 6)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_no_thread_of_gloo_outlives_a_run(precision, tmp_path):
    """One could abort the exit."""
    (script := tmp_path / "train.py").write_text(
        f"import pathlib, runpy, sys\nsys.path.append({str(ROOT)!r})\n"
        "runpy.run_module('tests.common.toy', run_name='__main__', alter_sys=True)\n"
        "for each in pathlib.Path('/proc/self/task').glob('*/comm'):\n"
        "    print('thread', each.read_text())"
    )
    output = run(script, "--out", tmp_path / "run", "--exchange-precision", precision, ranks=2)
    threads = output.partition("last.pt.")[2]
    assert "thread" in threads and "gloo" not in threads
