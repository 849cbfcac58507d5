import argparse
import json
import shutil

import numpy as np
import pytest
import timm.utils
import torch
import torchvision
from PIL import Image
from sklearn import metrics
from torchvision import transforms

from common.errors import UserError
from common.formats.figures import save_figure
from common.formats.images import read_image
from relabel import evaluate, predict
from relabel.dataset import open_images
from relabel.inference import plots
from relabel.metrics import read_real_labels, top_accuracies
from relabel.weights import load_model, load_trained
from tests.processes import checkpoint, run, summary
from tests.saved_as import every_way

from .conftest import COLORS, train_here


def scores(trained, tmp_path, *data, **options):
    out = tmp_path / "scores.json"
    evaluate.evaluate(
        evaluate.Options(checkpoint=trained, data=data, json=out, device="cpu", **options)
    )
    return json.loads(out.read_text())


@pytest.fixture(scope="module")
def oracle(trained, quarters):
    """The probabilities and labels of the training images, through torchvision's own pipeline."""
    normalize = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    steps = [transforms.Resize(19), transforms.CenterCrop(16), transforms.ToTensor(), normalize]
    images = torchvision.datasets.ImageFolder(quarters / "train", transforms.Compose(steps))
    with torch.no_grad():
        logits = load_model(trained)(torch.stack([image for image, _ in images]))
    return logits.double().softmax(1).numpy(), np.array(images.targets)


def test_figures_equal_scikit_learns_and_the_runs_own(trained, quarters, oracle, tmp_path):
    result, (probabilities, labels) = (
        scores(trained, tmp_path, quarters / "train", plots=tmp_path),
        oracle,
    )
    best = probabilities.argmax(1)
    assert result["top1"] == metrics.accuracy_score(labels, best)
    assert result["mean_class_top1"] == metrics.balanced_accuracy_score(labels, best)
    assert result["loss"] == pytest.approx(metrics.log_loss(labels, probabilities), rel=0.01)
    recalls = metrics.recall_score(labels, best, average=None).tolist()
    assert [result[f"top1_of_{name}"] for name in COLORS] == recalls
    assert result["loss"] == pytest.approx(summary(trained.parents[1])["last"]["loss"])
    assert read_image(tmp_path / "classes.png").std() > 10


def test_top_five_equals_scikit_learns():
    logits, labels = torch.randn(200, 9), torch.randint(9, (200,))
    expected = metrics.top_k_accuracy_score(labels, logits, k=5)
    assert float(top_accuracies(logits, labels)["top5"]) == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3])
def test_any_number_of_ranks_gives_the_same_figures(trained, quarters, tmp_path, ranks):
    flags = ["--checkpoint", trained, "--data", quarters / "train", "--batch-size", 5]
    run("relabel/evaluate.py", *flags, "--json", tmp_path / "ranks.json", ranks=ranks)
    alone = scores(trained, tmp_path, quarters / "train", batch_size=5)
    assert json.loads((tmp_path / "ranks.json").read_text()) == pytest.approx(alone, abs=1e-6)


def test_a_subset_of_the_classes_is_matched_by_name(trained, quarters, tmp_path):
    for name, copy in [("red", "Red"), ("white", "white")]:
        shutil.copytree(quarters / "train" / name, tmp_path / "some" / copy)
    result = scores(trained, tmp_path, quarters / "train", tmp_path / "some")
    assert result["some/count"] == 16
    assert result["some/top1"] == (result["train/top1_of_red"] + result["train/top1_of_white"]) / 2
    (tmp_path / "some/white").rename(tmp_path / "some/pink")
    with pytest.raises(UserError, match="some has classes that the model lacks: pink"):
        scores(trained, tmp_path, tmp_path / "some")


@pytest.fixture
def flat(tmp_path):
    (tmp_path / "val").mkdir()
    for name, color in [("a 1.JPEG", "red"), ("b.2.png", "blue"), ("c.png", "green")]:
        Image.new("RGB", (20, 20), color).save(tmp_path / "val" / name)
    return tmp_path / "val"


@every_way
def test_a_label_file_reads_the_same_however_it_was_saved(flat, save):
    rows = [["c", "dark green"], ["gone.png", "red"], ["val/a 1.jpeg", "red"], ["b.2.png", "blue"]]
    files = open_images(flat, label_file=save(flat.parent / "labels", rows, ["image", "class"]))
    assert [files.classes[label] for label in files.labels] == ["red", "blue", "dark green"]


@pytest.mark.parametrize("text", ["a 1 2\nb.2 0\nc 1\n", "red\nblue\ndark green\n", "2\n0\n1\n"])
def test_a_flat_folder_takes_class_names_or_numbers(trained, flat, tmp_path, text):
    (flat / "labels.txt").write_text(text)
    result = scores(trained, tmp_path, flat)
    assert (result["top1"], result["count"]) == (1, 3)


def test_kaggles_label_file_is_read_without_its_boxes(flat):
    rows = "".join(
        f"{name},n0000000{n} 1 2 3 4 n00000009 5 6 7 8 \n"
        for n, name in enumerate(["a 1", "b.2", "c"])
    )
    (flat / "labels.csv").write_text("ImageId,PredictionString\n" + rows)
    assert open_images(flat).classes == ["n00000000", "n00000001", "n00000002"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "no class folders and no labels.txt.*--label-file"),
        ("c 1\n", r"no label for a 1\.JPEG, b\.2\.png"),
        ("c 1\nc.png 2\n", "line 2: c.png has a second label"),
        ("c,,checked\n", "line 1: the label is missing"),
        ("7,c.png,red\n8,a 1.JPEG,red\n9,b.2.png,red\n", "line 1: the image is not in the first"),
        ("image,split,breed\nc,val,red\n", "line 1: which column holds the labels"),
        ("red\nblue\n", "has 2 lines"),
        ("3\n1\n2\n", "devkit"),
    ],
)
def test_a_faulty_label_file_is_named(flat, text, message):
    if text:
        (flat / "labels.txt").write_text(text)
    with pytest.raises(UserError, match=message):
        open_images(flat)


def test_real_follows_the_file_names_and_leaves_out_empty_lists(trained, tmp_path):
    for name, color in [("blue/3.png", "blue"), ("blue/1.png", "red"), ("red/2.png", "red")]:
        (tmp_path / "val" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (20, 20), color).save(tmp_path / "val" / name)
    (real := tmp_path / "real.json").write_text("\ufeff[[0, 2], [0], []]")
    result = scores(trained, tmp_path, tmp_path / "val", real=real)
    assert (result["real"], result["real_count"]) == (0.5, 2)
    assert read_real_labels(real, [tmp_path / "ILSVRC2012_val_00000002.JPEG"]) == [[0]]
    with pytest.raises(UserError, match="3 lists for 1 images"):
        read_real_labels(real, [tmp_path / "a.png"])


@pytest.mark.parametrize("wrapped", [False, True])
def test_the_authors_weights_load_with_imagenets_classes(tmp_path, wrapped):
    model, images = torchvision.models.resnet18().eval(), torch.randn(1, 3, 32, 32)
    state = model.state_dict()
    stored = {"state_dict": {f"module.{key}": value for key, value in state.items()}, "epoch": 3}
    torch.save(stored if wrapped else state, tmp_path / "weights.pth")
    classifier = load_trained(tmp_path / "weights.pth", "relabel/configs/imagenet_resnet18.py")
    torch.testing.assert_close(classifier.model(images), model(images))
    assert classifier.classes.match(["n01443537", "999"], tmp_path, "") == [1, 999]
    with pytest.raises(UserError, match=r"weights\.pth does not fit"):
        load_model(tmp_path / "weights.pth")


@pytest.mark.parametrize("stored", [False, True])
def test_predict_ranks_classes_and_draws_maps(
    trained, quarters, oracle, tmp_path, stored, monkeypatch
):
    file, out, drawn = quarters / "train/blue/v1.0.png", tmp_path / "out.json", []
    monkeypatch.setattr(
        plots, "save_figure", lambda f, path: drawn.append(f) or save_figure(f, path)
    )
    maps = quarters / "maps" if stored else None
    options = {"checkpoint": trained, "json": out, "plots": tmp_path, "device": "cpu"}
    predict.predict(predict.Options(paths=(file,), top=2, label_maps=maps, **options))
    (result,), expected = json.loads(out.read_text()), oracle[0][0]
    assert result["file"] == str(file)
    assert result["classes"] == [list(COLORS)[index] for index in expected.argsort()[:1:-1]]
    assert result["probabilities"] == pytest.approx(sorted(expected)[:1:-1], abs=0.01)
    assert read_image(tmp_path / "v1.0_labels.png").std() > 10
    printed = f"{result['classes'][0]} {result['probabilities'][0]:.3f}"
    assert drawn[0].axes[0].get_xlabel().startswith(printed) != stored


@every_way
def test_a_label_file_may_have_further_columns(flat, save):
    header = ["image", "label", "source", "score"]
    rows = [["c", "7", "12", "0.5"], ["a.jpeg", "3", "4", "0.25"], ["b.2.png", "5", "4", "1"]]
    (flat / "a 1.JPEG").rename(flat / "a.JPEG")
    files = open_images(flat, label_file=save(flat.parent / "labels", rows, header))
    assert [files.classes[label] for label in files.labels] == ["3", "5", "7"]


def test_without_a_header_the_second_column_is_the_label(flat):
    (flat / "labels.csv").write_text('c,dark green,x\na 1,"red, or so",y\nb.2,blue\n')
    assert open_images(flat).classes == ["blue", "dark green", "red, or so"]


def test_a_label_file_is_never_ignored(trained, quarters, flat, tmp_path):
    data, labels = quarters / "train", tmp_path / "labels.csv"
    labels.write_text("".join(f"{name},red\n" for name in open_images(data).paths))
    result = scores(trained, tmp_path, data, label_file=labels)
    assert [key for key in result if key.startswith("top1_of")] == ["top1_of_red"]
    labels.write_text(labels.read_text().replace("0.png,red", "0.png,first"))
    train_here("--data", data, "--label-file", labels, "--steps", 1, "--out", tmp_path / "run")
    assert checkpoint(tmp_path / "run")["classes"] == ["first", "red"]

    labels.write_text("a 1,red\nb.2,blue\nc,dark green\n")
    both = scores(trained, tmp_path, flat, data, label_file=labels)
    assert (both["val/count"], both["val/top1"], both["train/count"]) == (3, 1, 32)
    with pytest.raises(UserError, match=r"labels\.csv names none of the 32 images"):
        scores(trained, tmp_path, data, label_file=labels)
    labels.write_text("v1.0.png,red\n")
    with pytest.raises(UserError, match=r"several images are v1\.0\.png\. Add its folder"):
        scores(trained, tmp_path, data, label_file=labels)
    (tmp_path / "list.txt").write_text("val/c.png 0\n")
    with pytest.raises(UserError, match="Drop --label-file"):
        scores(trained, tmp_path, tmp_path / "list.txt", label_file=labels)


def test_a_subset_is_scored_among_its_own_classes(trained, quarters, oracle, tmp_path):
    for name in ("blue", "white"):
        shutil.copytree(quarters / "train" / name, tmp_path / "some" / name)
    probabilities, labels = oracle
    kept = np.isin(labels, [0, 3])
    among = probabilities[kept][:, [0, 3]] / probabilities[kept][:, [0, 3]].sum(1, keepdims=True)
    result = scores(trained, tmp_path, tmp_path / "some", subset=True)
    assert result["top1"] == metrics.accuracy_score(labels[kept] == 3, among.argmax(1))
    assert result["loss"] == pytest.approx(metrics.log_loss(labels[kept], among), rel=0.02)
    assert result["loss"] < scores(trained, tmp_path, tmp_path / "some")["loss"]


def test_timms_training_checkpoints_load_and_describe_themselves(quarters, tmp_path):
    model = timm.create_model("test_resnet", num_classes=4).eval()
    args = argparse.Namespace(model="test_resnet", img_size=40, mean=[0.25], crop_pct=None)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    timm.utils.CheckpointSaver(
        model, optimizer, args, checkpoint_dir=str(tmp_path)
    ).save_checkpoint(0, 1.0)
    loaded, images = load_trained(tmp_path / "last.pth.tar"), torch.randn(2, 3, 40, 40)
    torch.testing.assert_close(loaded.model(images), model(images))
    assert loaded.preprocessing[:3] == (40, model.pretrained_cfg["crop_pct"], (0.25,) * 3)
    flags = ["--model", "timm/test_resnet", "--init", tmp_path / "last.pth.tar", "--max-steps", 0]
    train_here("--data", quarters / "train", *flags, "--out", tmp_path / "run")
    assert torch.equal(checkpoint(tmp_path / "run")["model"]["fc.weight"], model.fc.weight)
