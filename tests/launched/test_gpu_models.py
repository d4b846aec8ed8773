"""Jobs whose models and losses are written for a GPU end with the weights of plain PyTorch on that GPU."""

import pytest
import torch
from torch.nn.functional import cross_entropy

from dsbatch.errors import DsbatchError
from dsbatch.job_files.job import job_for
from dsbatch.job_files.syntax.document import Document
from dsbatch.train.layer_list import list_layers
from tests.launched.harness import job, train, weights_of
from tests.launched.reference import largest_difference, train_plainly
from tests.models import written_for_gpus as models

MODELS = "moved", "made_on_the_gpu", "GlobalDevice", "AsksIsCuda", "AsksDeviceType", "AsksType", "caching"
LOSSES = "weighted_on_the_host", "WeightedOnTheGpu", "weighted_function"
CASES = {
    **{name: {"model": name} for name in (*MODELS, "ComputesOnTheHost", "MovesItsAttribute", "TrainsOnly")},
    **{name: {"loss": name} for name in LOSSES},
    "data_on_the_gpu": {"dataset": "data_on_the_gpu"},
}
LAYOUTS = {
    "two stages": {"stages": 2, "cuts": [1], "micro_batch": 8},
    "one monitored stage": {"stages": 1, "monitor": {}, "micro_batch": 2},
}
RUNS = [
    (name, layout) for name in CASES for layout in LAYOUTS if (name, layout) != ("TrainsOnly", "two stages")
]
STEPS = 3


def config(folder, name, layout):
    names = {"model": "Plain", "dataset": "data"} | CASES[name]
    section = {key: f"{models.__name__}:{value}" for key, value in names.items()}
    return job(folder / layout / name, global_batch=8, max_steps=STEPS, **section, **LAYOUTS[layout])


@pytest.mark.parametrize(("name", "layout"), RUNS)
def test_it_trains_as_plain_pytorch_does_on_the_gpu(tmp_path, request, name, layout):
    given = config(tmp_path, name, layout)
    weights = weights_of(train(given, kind="emulated"))
    request.getfixturevalue("gpu")
    torch.manual_seed(0)
    model = getattr(models, CASES[name].get("model", "Plain"))()
    loss_fn = models.weighted_function if name in LOSSES else cross_entropy
    train_plainly(model, models.data()[0], given, STEPS, device="cuda", loss_fn=loss_fn)
    assert largest_difference(weights, model.state_dict()) < 1e-5


def test_layers_lists_the_layers_that_training_will_have(gpu, monkeypatch, tmp_path):
    monkeypatch.delenv("DS_ACCELERATOR", raising=False)
    given = config(tmp_path, "GlobalDevice", "two stages")
    listed = list_layers(job_for(Document("job", "", given), 2))
    assert [layer["modules"] for layer in listed["layers"]] == [["first"], ["second"], ["third"]]
    given["dsbatch"]["model"] = f"{models.__name__}:Forgetful"
    with pytest.raises(DsbatchError, match="Register that tensor as a buffer"):
        list_layers(job_for(Document("job", "", given), 2))
