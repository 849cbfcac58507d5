import re
from dataclasses import dataclass
from pathlib import Path

import pytest

from common.config import config_from_checkpoint, load_config
from common.errors import UserError
from common.options import plain_values
from tests.processes import store_run

from .toy import Config


@pytest.fixture
def load(tmp_path):
    def load(recipe="", flags="", demo_data=None):
        (tmp_path / "mine.py").write_bytes(recipe.encode())
        return load_config(Config, demo_data, ["--cfg", str(tmp_path / "mine.py"), *flags.split()])

    return load


def test_flags_override_the_recipe_and_the_recipe_its_base(load, tmp_path):
    (tmp_path / "base.py").write_text("lr = 1\nseed = 1\nsize = 1\nval_data = 'a'\n")
    recipe = (
        "\ufeffimport math\r\nbase = 'base.py'\r\n_k = 2\r\nseed = size = _k\r\nsteps = 1e3\r\n"
    )
    cfg = load(recipe, "--size=3 --data d")
    assert (cfg.batch_size, cfg.lr, cfg.seed, cfg.size, cfg.steps) == (24, 1.0, 2, 3, 1000)
    assert (cfg.data, cfg.val_data) == (Path("d"), (Path("a"),))


def test_a_flag_takes_back_its_alternative_in_the_recipe(load):
    cfg = load("steps = 9\nval_data = ['a']", "--data d --epochs 2 --val-fraction 0.5")
    assert (cfg.steps, cfg.epochs, cfg.val_data, cfg.val_fraction) == (None, 2, (), 0.5)


def test_the_demos_data_is_used_only_where_none_is_named(load):
    def demo():
        return {"data": Path("train"), "val_data": (Path("val"),)}

    assert load("demo = True\ndata = None", "", demo).val_data == (Path("val"),)
    assert load("demo = True", "--val-fraction 0.1", demo).val_data == ()
    assert load("demo = True\nepochs = 2", "--steps 3", demo).steps == 3
    assert load("demo = True", "--data mine", demo).val_data == ()
    with pytest.raises(UserError, match="Pass --data"):
        load("", "", demo)


@pytest.mark.parametrize(
    ("variables", "name"),
    [
        ({}, "mine"),
        ({"SLURM_JOB_ID": "7"}, "mine-7"),
        ({"SLURM_JOB_ID": "9", "SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "2"}, "mine-7_2"),
    ],
)
def test_the_default_folder_names_task_recipe_and_job(load, monkeypatch, variables, name):
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    assert load(flags="--data d").out == Path("runs", "common", name)


@pytest.mark.parametrize(
    ("recipe", "flags", "message"),
    [
        ("", "--batchsize 3", "Unknown option --batchsize. Did you mean --batch-size?"),
        ("", "--batch-size many", "--batch-size"),
        ("", "--batch-size 0", "--batch-size must be greater than 0, not 0"),
        ("", "--val-fraction 1", "--val-fraction must be less than 1, not 1.0"),
        ("", "--val-fraction -0.1", "--val-fraction must be greater than or equal to 0"),
        ("", "--lr nan", "--lr must be a finite number"),
        ("", "--device gpu", "'auto', 'cpu', 'cuda'"),
        ("", "--epochs 1 --steps 2", "Both --epochs and --steps"),
        ("", "--best-metric scor", "Did you mean score?"),
        ("", "--best-metric c/loss --val-data a b", "Use loss or a/loss or b/loss"),
        ("", "--val-data a a", "given twice"),
        ("batchsize = 3", "", "mine.py: unknown option batchsize. Did you mean batch_size?"),
        ("lr = '0.1'", "", "mine.py: lr must be a number, not '0.1'."),
        ("seed = 1.5", "", "seed must be a valid integer, not 1.5."),
        ("init = 3", "", "init must be a valid path, not 3."),
        ("epochs = True", "", "epochs must be a number, not True"),
        ("seed = 1\nlr = = 2", "", "mine.py, line 2"),
        ("seed = 1\ndevice = cpu", "", "mine.py, line 2: name 'cpu' is not defined"),
        ("base = 'mine.py'", "", "builds on itself"),
        ("base = 'gone.py'", "", "gone.py (the base of"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it(load, recipe, flags, message):
    with pytest.raises(UserError, match=re.escape(message)) as raised:
        load(recipe, f"--data d {flags}")
    assert "\n" not in str(raised.value)


def test_stored_options_come_back_and_missing_ones_take_their_default(load):
    cfg = load("scores = [1, 2]", "--data d --val-data a b")
    assert config_from_checkpoint(Config, {"config": plain_values(cfg)}, Path()) == cfg
    assert config_from_checkpoint(Config, {"config": {"theirs": 1}}, Path()) == Config(
        takes_every_file=True
    )


def test_a_run_keeps_what_its_recipe_and_flags_no_longer_say(load, tmp_path):
    store_run(tmp_path, Config.TASK, cfg="elsewhere/mine.py", seed=5, lr=0.3, log_every=7)
    continues = f"--data d --out {tmp_path}"
    cfg = load("", continues)
    assert (cfg.seed, cfg.lr, cfg.log_every) == (5, 0.3, Config.log_every)
    cfg = load("lr = 0.2", f"{continues} --seed 0")  # which resuming then refuses
    assert (cfg.seed, cfg.lr) == (0, 0.2)
    assert load("", f"{continues} --resume never").seed == 0


def test_another_recipe_does_not_slip_into_a_run_through_its_defaults(load, tmp_path):
    store_run(tmp_path, Config.TASK, cfg="other.py", seed=5)
    assert load("", f"--data d --out {tmp_path}").seed == 0


def test_a_range_holds_where_a_task_changes_the_default():
    @dataclass(frozen=True, kw_only=True)
    class Mine(Config):
        epochs: int = 3
        lr: float | None = None

    assert Mine(lr=1).lr == 1.0
    for wrong in ({"epochs": 0}, {"lr": -1}):
        with pytest.raises(UserError, match="must be greater than"):
            Mine(**wrong)
