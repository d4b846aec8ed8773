import gzip
import hashlib
import os
import pickle
import struct
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
import torch
import torchvision
from torchvision import transforms

from dsbatch.errors import DsbatchError, UnreadableError
from dsbatch.job_files.job import job_for, read_job
from dsbatch.launching.launcher import free_port
from dsbatch.train.datasets import mnist
from dsbatch.train.datasets.loading import load_datasets

RANDOM = np.random.RandomState(0)
DIGITS, PHOTOS = (RANDOM.randint(256, size=shape, dtype=np.uint8) for shape in [(6, 28, 28), (12, 3072)])
BATCHES = [f"data_batch_{n}" for n in range(1, 6)] + ["test_batch"]


@pytest.fixture(autouse=True)
def no_network(monkeypatch, tmp_path):
    """Downloads go to a closed port of this machine."""
    closed = f"http://127.0.0.1:{free_port()}/"
    monkeypatch.setattr(torchvision.datasets.MNIST, "mirrors", [closed])
    monkeypatch.setattr(torchvision.datasets.CIFAR10, "url", closed + "cifar-10-python.tar.gz")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def load(name, folder="data", *more):
    overrides = [f"dsbatch.dataset={name}", f"dsbatch.data_dir={folder}", *more]
    return load_datasets(job_for(read_job("resnet18-mnist", overrides), 2))


def write_mnist(folder, spell=str, pack=bytes):
    folder.mkdir(parents=True, exist_ok=True)
    for split, rows in (("train", range(4)), ("t10k", range(4, 6))):
        images = struct.pack(">4I", 2051, len(rows), 28, 28) + DIGITS[rows].tobytes()
        (folder / spell(f"{split}-images-idx3-ubyte")).write_bytes(pack(images))
        labels = struct.pack(">2I", 2049, len(rows)) + bytes(rows)
        (folder / spell(f"{split}-labels-idx1-ubyte")).write_bytes(pack(labels))


def write_cifar(folder, layout):
    folder.mkdir(parents=True, exist_ok=True)
    for number, name in enumerate(BATCHES):
        rows = PHOTOS[2 * number : 2 * number + 2]
        if layout == "bin":
            (folder / f"{name}.bin").write_bytes(b"".join(bytes([number]) + row.tobytes() for row in rows))
        else:
            (folder / name).write_bytes(pickle.dumps({b"data": rows, b"labels": [number] * 2}, protocol=2))


@pytest.mark.parametrize(
    ("folder", "spell", "pack"),
    [
        ("MNIST/raw", str, bytes),
        ("MNIST/raw", "{}.gz".format, gzip.compress),
        (".", "{}.gz".format, bytes),
        (".", str, gzip.compress),
        ("mnist", lambda name: name.replace("-idx", ".idx"), bytes),
    ],
)
def test_mnist_in_any_layout_equals_torchvisions(tmp_path, folder, spell, pack):
    write_mnist(tmp_path / "theirs/MNIST/raw")
    write_mnist(tmp_path / "ours" / folder, spell, pack)
    steps = [transforms.Pad(2), transforms.ToTensor(), transforms.Normalize(0.1307, 0.3081)]
    for ours, train in zip(load("mnist", tmp_path / "ours"), (True, False), strict=True):
        theirs = torchvision.datasets.MNIST(tmp_path / "theirs", train, transforms.Compose(steps))
        assert len(ours) == len(theirs)
        for (image, label), (expected, digit) in zip(ours, theirs, strict=True):
            torch.testing.assert_close(image, expected.repeat(3, 1, 1))
            assert label == digit


@pytest.mark.parametrize("layout", ["py", "bin"])
@pytest.mark.parametrize("place", ["folder", "bare", "archive"])
def test_cifar_in_any_layout(tmp_path, layout, place):
    data, folder = tmp_path / "data", f"cifar-10-batches-{layout}"
    write_cifar({"folder": data / folder, "bare": data, "archive": tmp_path / folder}[place], layout)
    if place == "archive":
        data.mkdir()
        with tarfile.open(
            data / f"cifar-10-{'python' if layout == 'py' else 'binary'}.tar.gz", "w:gz"
        ) as tar:
            tar.add(tmp_path / folder, folder)
    train, test = load("cifar10", data)
    normalise = transforms.Normalize((0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616))
    images, labels = map(torch.cat, zip(train.batch(list(range(10))), test.batch([0, 1]), strict=True))
    torch.testing.assert_close(images, normalise(torch.from_numpy(PHOTOS).view(12, 3, 32, 32) / 255))
    assert labels.tolist() == [number // 2 for number in range(12)]


def test_a_pickle_runs_no_code(tmp_path):
    class Planted:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    write_cifar(tmp_path, "py")
    (tmp_path / "test_batch").write_bytes(pickle.dumps(Planted()))
    with pytest.raises(UnreadableError, match="asks to run"):
        load("cifar10", tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("file", ["train-images-idx3-ubyte", "t10k-labels-idx1-ubyte", "data_batch_3.bin"])
def test_a_file_cut_short_is_named(tmp_path, file):
    write_mnist(tmp_path)
    write_cifar(tmp_path, "bin")
    (tmp_path / file).write_bytes((tmp_path / file).read_bytes()[:-1])
    with pytest.raises(UnreadableError, match=file):
        load("cifar10" if "batch" in file else "mnist", tmp_path)


@pytest.mark.parametrize(
    ("name", "file"), [("mnist", "t10k-labels-idx1-ubyte.gz"), ("cifar10", "cifar-10-python")]
)
def test_with_no_network_it_says_which_files_to_put_where(tmp_path, name, file):
    with pytest.raises(DsbatchError, match=f"(?s)put this in {tmp_path}.*{file}"):
        load(name, tmp_path)


@pytest.mark.parametrize("is_read_only", [False, True])
def test_a_download_tries_the_mirrors_and_checks_the_sum(tmp_path, monkeypatch, is_read_only):
    write_mnist(tmp_path / "served/good", "{}.gz".format, gzip.compress)
    write_mnist(tmp_path / "served/bad", "{}.gz".format, lambda _: b"a login page")
    sums = [
        (path.name, hashlib.md5(path.read_bytes()).hexdigest())
        for path in (tmp_path / "served/good").iterdir()
    ]
    with HTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "served")
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        mirrors = [f"http://127.0.0.1:{server.server_port}/{name}/" for name in ("none", "bad", "good")]
        monkeypatch.setattr(torchvision.datasets.MNIST, "mirrors", mirrors)
        monkeypatch.setattr(torchvision.datasets.MNIST, "resources", sums)
        monkeypatch.setattr(os, "access", lambda *_: not is_read_only)  # No mode stops root.
        try:
            assert [len(split) for split in load("mnist", tmp_path / "data")] == [4, 2]
        finally:
            server.shutdown()
    assert mnist.find(tmp_path / ("cache/dsbatch" if is_read_only else "data"))


def test_mnist_5k_has_400_and_100_of_each_digit():
    train, test = load("mnist-5k")
    assert (train.labels.bincount().tolist(), test.labels.bincount().tolist()) == ([400] * 10, [100] * 10)


def test_image_size_and_classes():
    train, _ = load("synthetic", "data", "dsbatch.image_size=48", "dsbatch.num_classes=3")
    assert (train[0][0].shape, train.labels.max()) == ((3, 48, 48), 2)
    with pytest.raises(DsbatchError, match="has 10 classes"):
        load("mnist-5k", "data", "dsbatch.num_classes=3")


@pytest.mark.parametrize(("name", "lengths"), [("mnist", [60_000, 10_000]), ("cifar10", [10_000, 2_000])])
def test_the_real_files(shared, name, lengths):
    train, test = load(name, shared / "data")
    assert [len(train), len(test)] == lengths
    images = test.batch(list(range(2000)))[0][:, :, 2:-2, 2:-2]
    assert abs(images.mean()) < 0.1 and abs(images.std() - 1) < 0.1
