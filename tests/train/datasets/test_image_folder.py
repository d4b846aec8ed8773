import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import datasets, transforms

from dsbatch.errors import DsbatchError
from dsbatch.job_files.job import job_for, read_job
from dsbatch.train.datasets.loading import load_datasets


def save(path, pixels=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    random = np.random.RandomState(len(str(path)))
    Image.fromarray(random.randint(256, size=(20, 30, 3), dtype=np.uint8) if pixels is None else pixels).save(
        path, **options
    )


def load(folder, **section):
    section |= {"dataset": "imagefolder", "data_dir": folder, "image_size": 16}
    return load_datasets(
        job_for(read_job("demo", [f"dsbatch.{key}={value}" for key, value in section.items()]), 2)
    )


def test_the_samples_are_torchvisions_and_the_test_set_keeps_the_training_labels(tmp_path):
    for name in ("train/cat/1.png", "train/cat/more/2.JPG", "train/dog/1.png", "val/dog/3.png"):
        save(tmp_path / name)
    steps = [transforms.Resize(16), transforms.CenterCrop(16), transforms.ToTensor()]
    steps.append(transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))
    theirs = list(datasets.ImageFolder(tmp_path / "train", transforms.Compose(steps)))
    for name in ("train/.ipynb_checkpoints/1.png", "train/cat/._1.png", "train/__MACOSX/1.png"):
        save(tmp_path / name)
    train, test = load(tmp_path)
    assert (len(train), len(test), test[0][1]) == (3, 1, 1)
    for index, (image, label) in enumerate(theirs):
        assert train[index][1] == label and torch.allclose(train[index][0], image, atol=1e-6)


def test_grey_16_bit_and_rotated_files_give_the_same_picture(tmp_path):
    grey = np.random.RandomState(0).randint(256, size=(16, 16), dtype=np.uint8)
    turned = Image.Exif()
    turned[0x0112] = 6
    save(tmp_path / "a/plain.png", np.stack([grey] * 3, -1))
    save(tmp_path / "b/grey.png", grey)
    save(tmp_path / "b/deep.png", grey.astype(np.uint16) * 256)
    save(tmp_path / "b/turned.png", np.rot90(grey), exif=turned)
    train, test = load(tmp_path)
    assert test is None and all(torch.equal(train[index][0], train[0][0]) for index in (1, 2, 3))


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ((), "Cannot read .*images: No such file"),
        (("1.png", "2.png"), "Give each class a folder"),
        (("train/a/1.png", "train/b/1.png", "test/c/1.png"), 'The class "c" in .* has no training image'),
        (("a/1.png", "b/1.png", "c/1.png"), 'has 3 classes. Raise "num_classes"'),
    ],
)
def test_a_folder_of_another_form_is_refused(tmp_path, names, expected):
    for name in names:
        save(tmp_path / "images" / name)
    with pytest.raises(DsbatchError, match=expected):
        load(tmp_path / "images", num_classes=2)


def test_a_damaged_image_is_named(tmp_path):
    save(tmp_path / "a/1.png"), save(tmp_path / "b/1.png")
    (tmp_path / "b/1.png").write_bytes((tmp_path / "a/1.png").read_bytes()[:200])
    with pytest.raises(DsbatchError, match=r"b/1\.png is not a readable image"):
        load(tmp_path)[0][1]
