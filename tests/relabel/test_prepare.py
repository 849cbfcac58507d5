import contextlib
import csv
import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from common.errors import UserError
from relabel.dataset import open_images
from relabel.formats import packing
from relabel.formats.classes import ModelClasses, read_class_map
from relabel.formats.label_maps import open_label_maps
from relabel.label_pooling import pool_labels
from relabel.prepare import Options, prepare
from relabel.teacher import Teacher, local_logits
from relabel.weights import build_network, load_trained
from tests.mutations import capped
from tests.processes import history, run
from tests.saved_as import every_way

from .conftest import train_here, write_quarters


def make(data, out, **options):
    prepare(Options(data=data, out=out, device="cpu", **options))
    return out


def all_maps(folder, data):
    files, maps = open_images(data), open_label_maps(folder)
    maps.match(files)
    return maps.read(np.arange(len(files)))


@pytest.fixture(scope="module")
def packed(quarters, tmp_path_factory):
    out = tmp_path_factory.mktemp("packed")
    return make(quarters / "train", out, label_maps=quarters / "maps", batch_size=3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_packing_changes_no_value(tmp_path, dtype):
    write_quarters(tmp_path)
    for path in tmp_path.glob("maps/*/*.pt"):
        maps = torch.load(path)
        maps[0] += torch.rand_like(maps[0])
        torch.save(maps.to(dtype), path)
    make(tmp_path / "train", tmp_path / "packed", label_maps=tmp_path / "maps", workers=1)
    ours, published = (all_maps(tmp_path / name, tmp_path / "train") for name in ("packed", "maps"))
    assert torch.equal(ours, published)
    assert np.load(tmp_path / "packed/maps.npy")["logits"].itemsize == dtype.itemsize


def test_maps_follow_their_images_into_a_resized_subset(quarters, packed, tmp_path):
    data = shutil.copytree(
        quarters / "train", tmp_path / "a", ignore=shutil.ignore_patterns("*[25].png")
    )
    for path in data.glob("*/*"):
        Image.open(path).resize((50, 30)).save(path, "JPEG")
    assert torch.equal(all_maps(packed, data), all_maps(quarters / "maps", data))


@pytest.mark.parametrize("kind", ["packed", "published"])
def test_maps_for_other_data_are_refused_by_name(quarters, packed, tmp_path, kind):
    maps = packed if kind == "packed" else quarters / "maps"
    data = shutil.copytree(quarters / "train", tmp_path / "train")
    shutil.copy(data / "red/v1.0.png", data / "red/new.png")
    with pytest.raises(UserError, match=r"no map for 1 of the 33 images .*red/new\.png"):
        all_maps(maps, data)
    (data / "red").rename(data / "pink")
    with pytest.raises(UserError, match=r"another class list .* differ in pink, red"):
        all_maps(maps, data)


def test_other_pictures_under_the_same_names_are_refused(packed, tmp_path):
    with pytest.raises(UserError, match="other images under the same names"):
        all_maps(packed, write_quarters(tmp_path, seed=1) / "train")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (torch.full((2, 2, 12, 20), 999.0), "names class 999"),
        (torch.zeros(2, 2, 5, 5), "like the others"),
        (torch.full((2, 2, 12, 20), torch.nan), "NaN"),
        ({"a": 1}, "not a label map"),
    ],
)
def test_a_faulty_published_map_is_named(tmp_path, content, message):
    torch.save(content, write_quarters(tmp_path) / "maps/red/v1.3.pt")
    with pytest.raises(UserError, match=rf"red/v1\.3\.pt .*{message}"):
        all_maps(tmp_path / "maps", tmp_path / "train")


@given(
    st.sampled_from(["maps.npy", "images.txt", "label_maps.json"]),
    st.integers(0, 300),
    st.integers(-1, 255),
)
@capped
def test_damaged_packed_maps_give_maps_or_our_error(
    quarters, packed, tmp_path, name, position, value
):
    folder = shutil.copytree(packed, tmp_path / "copy", dirs_exist_ok=True)
    content = (folder / name).read_bytes()
    damage = b"" if value < 0 else bytes([value]) + content[position + 1 :]
    (folder / name).write_bytes(content[:position] + damage)
    with contextlib.suppress(UserError):
        maps = all_maps(folder, quarters / "train")
        assert value >= 0
        assert pool_labels(maps, torch.rand(32, 4), 4).shape == (32, 4)


def test_a_newer_format_is_named(packed, tmp_path):
    folder = shutil.copytree(packed, tmp_path / "copy")
    (folder / "label_maps.json").write_text('{"format_version": 2}')
    with pytest.raises(UserError, match="Update vision-recipes"):
        open_label_maps(folder)


@pytest.mark.slow
def test_an_interrupted_job_continues_on_two_ranks_to_the_same_maps(quarters, trained, tmp_path):
    data = shutil.copytree(quarters / "train", tmp_path / "train")
    options = {"teacher": str(trained), "batch_size": 1}
    whole = all_maps(make(data, tmp_path / "whole", **options), data)
    (data / "dark green/v1.3.png").write_bytes(b"")
    with pytest.raises(UserError, match=r"v1\.3\.png .*--skip-unreadable"):
        make(data, tmp_path / "out", workers=1, **options)
    with pytest.raises(UserError, match="unfinished"):
        open_label_maps(tmp_path / "out")
    with pytest.raises(UserError, match="other settings"):
        make(data, tmp_path / "out", temperature=0.5, **options)

    flags = ["--data", data, "--teacher", trained, "--out", tmp_path / "out", "--skip-unreadable"]
    output = run("relabel/prepare.py", *flags, ranks=2)
    assert "1 new or changed, 31 unchanged" in output
    assert "v1.3.png" in output
    resumed, intact = all_maps(tmp_path / "out", data), torch.arange(32) != 11
    boxes = torch.tensor([[0.1, 0.2, 0.6, 0.9]] * 32)
    targets, expected = pool_labels(resumed, boxes, 4), pool_labels(whole, boxes, 4)
    torch.testing.assert_close(targets[intact], expected[intact], atol=1e-4, rtol=0)
    assert targets[11].tolist() == pytest.approx([0, 1, 0, 0], abs=1e-6)
    assert not (tmp_path / "out" / packing.PARTS).exists()


def test_the_report_puts_a_mislabelled_image_first(quarters, trained, tmp_path):
    for name, color in [("=red", "red"), ("blue", "blue")]:
        (tmp_path / "train" / name).mkdir(parents=True)
        for number in range(2):
            Image.new("RGB", (20, 20), color).save(tmp_path / "train" / name / f"{number}.png")
    Image.new("RGB", (20, 20), "blue").save(tmp_path / "train/=red/wrong.png")
    with pytest.raises(UserError, match=r"lacks: =red.*--class-map"):
        make(tmp_path / "train", tmp_path / "out", teacher=str(trained))
    (tmp_path / "map.txt").write_text("=red red\n=red white\nblue 0\n")
    make(tmp_path / "train", tmp_path / "out", teacher=str(trained), class_map=tmp_path / "map.txt")
    (suspect,) = csv.DictReader((tmp_path / "out/suspects.csv").read_text().splitlines())
    assert (suspect["file"], suspect["map_class"]) == ("'=red/wrong.png", "blue")
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert report["agreement"] == 0.8
    assert report["sharpness"] > 0.9


TEACHER = ModelClasses(["ant", "bee", "cat", "dog"], 4)


@every_way
def test_a_class_map_reads_the_same_however_it_was_saved(tmp_path, save):
    rows = [["my pets", "dog"], ["My Pets", 2], ["elsewhere", 1], ["insects", "ant"]]
    path = save(tmp_path / "map.txt", rows, ["folder", "class"])
    assert read_class_map(path, TEACHER, ["insects", "my pets"]) == [[0], [2, 3]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a ant\nb fox\n", "line 2: .* no class fox"),
        ("a 0\n", "folder b"),
        ("a\nb\n", "names 2 classes"),
    ],
)
def test_a_faulty_class_map_is_named(tmp_path, text, message):
    (tmp_path / "map.txt").write_text(text)
    with pytest.raises(UserError, match=message):
        read_class_map(tmp_path / "map.txt", TEACHER, ["a", "b"])


def test_a_class_map_may_name_the_teachers_classes_in_order(tmp_path):
    (tmp_path / "map.txt").write_text("x\nb\ny\na\n")
    assert read_class_map(tmp_path / "map.txt", TEACHER, ["a", "b"]) == [[3], [1]]


@pytest.mark.parametrize("name", ["tiny", "resnet18", "mobilenet_v2", "timm/test_resnet"])
def test_local_logits_average_to_a_linear_classifiers_own(name):
    model, images = build_network(name, 7, 224).train(), torch.randn(2, 3, 64, 96)
    for _ in range(3):  # so that BN's statistics let a signal through
        model(images)
    with torch.no_grad():
        logits = local_logits(model.eval(), images)
        torch.testing.assert_close(logits.mean((1, 2)), model(images), atol=1e-5, rtol=1e-4)
    assert logits.shape[2] == 1.5 * logits.shape[1]


def test_a_transformer_gives_a_logit_for_each_patch_and_alexnet_is_refused():
    assert local_logits(build_network("test_vit", 7, 64), torch.randn(2, 3, 64, 64)).shape == (
        2,
        4,
        4,
        7,
    )
    with torch.device("meta"), pytest.raises(UserError, match="global pooling"):
        local_logits(build_network("alexnet", 7, 224), torch.randn(1, 3, 224, 224))


def test_a_teachers_offset_changes_no_target_and_its_temperature_does(trained):
    classifier, pixels = (
        load_trained(trained),
        torch.randint(256, (3, 32, 32, 3), dtype=torch.uint8),
    )

    def targets(**options):
        maps = Teacher(classifier, torch.device("cpu"), top_k=2, **options)(pixels)
        return pool_labels(maps, torch.tensor([[0.1, 0.2, 0.9, 0.6]] * 3), 4)

    before = targets()
    classifier.model.fc.bias.data -= 9.9
    torch.testing.assert_close(targets(), before)
    torch.testing.assert_close(targets(temperature=0.5), (2 * before.log()).softmax(1))


@pytest.mark.slow
def test_a_real_teacher_labels_real_images_and_training_reads_them(real_data, tmp_path):
    data, teacher = real_data / "relabel/imagenet_sample", "timm/resnet18.a1_in1k"
    try:
        classifier = load_trained(teacher)
    except UserError as error:
        pytest.skip(f"needs the model hub: {error}")
    maps = make(data / "train", tmp_path / "maps", teacher=teacher)
    report = json.loads((maps / "report.json").read_text())
    assert report["agreement"] > 0.5
    assert 0.5 <= report["sharpness_all_classes"] < report["sharpness"]

    classifier.model.fc.bias.data += 7
    torch.save(classifier.model.state_dict(), tmp_path / "shifted.pth")
    (tmp_path / "cfg.py").write_text(f"model = '{teacher}'")
    shifted = make(
        data / "train",
        tmp_path / "b",
        teacher=str(tmp_path / "shifted.pth"),
        cfg=tmp_path / "cfg.py",
    )
    boxes = torch.tensor([[0.1, 0.2, 0.9, 0.6]] * 60)
    targets = [pool_labels(all_maps(each, data / "train"), boxes, 15) for each in (maps, shifted)]
    torch.testing.assert_close(*targets, atol=1e-4, rtol=0)

    flags = ["--data", data / "train", "--val-data", data / "val", "--label-maps", maps]
    short = ["--steps", 50, "--image-size", 112]
    train_here("--cfg", "relabel/configs/small.py", *flags, *short, "--out", tmp_path / "run")
    assert history(tmp_path / "run", "val")[-1]["top1"] > 0.5


def test_published_maps_follow_their_files_and_a_new_class_starts_anew(tmp_path):
    data, maps = write_quarters(tmp_path) / "train", tmp_path / "maps"
    out = make(data, tmp_path / "out", label_maps=maps)
    shutil.copy(maps / "red/v1.0.pt", maps / "blue/v1.0.pt")
    (data / "red/v1.3.png").unlink()
    assert torch.equal(all_maps(make(data, out, label_maps=maps), data), all_maps(maps, data))
    for folder in (data, maps):
        shutil.copytree(folder / "red", folder / "yellow")
    assert torch.equal(all_maps(make(data, out, label_maps=maps), data), all_maps(maps, data))


def test_parts_that_a_release_left_are_kept(quarters, packed, tmp_path, caplog):
    plan = json.loads((packed / "label_maps.json").read_text()) | {"part_size": 8}
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/plan.json").write_text(json.dumps(plan))
    np.save(tmp_path / "parts/0000000008.npy", np.load(packed / "maps.npy")[8:16])
    make(quarters / "train", tmp_path, label_maps=quarters / "maps")
    assert "24 new or changed, 8 unchanged" in caplog.text
    assert (tmp_path / "maps.npy").read_bytes() == (packed / "maps.npy").read_bytes()


def test_a_header_may_reorder_a_class_map_and_a_label_file(tmp_path):
    (tmp_path / "map.txt").write_text("teacher class,folder\ndog,pets\nant,insects\n")
    assert read_class_map(tmp_path / "map.txt", TEACHER, ["insects", "pets"]) == [[0], [3]]
    (tmp_path / "a.jpg").touch(), (tmp_path / "b.jpg").touch()
    (tmp_path / "labels.csv").write_text("class,score,image\ndog,1,a\nant,1,b.jpg\n")
    assert (open_images(tmp_path).classes, *open_images(tmp_path).labels) == (["ant", "dog"], 1, 0)
    (tmp_path / "labels.csv").write_text("image,class\na.jpg,dog\nb.jpg,n/a\n")
    with pytest.raises(UserError, match="line 3: `n/a` stands for a missing label"):
        open_images(tmp_path)
