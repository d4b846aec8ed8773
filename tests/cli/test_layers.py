import json

from tests.launched.harness import environment


def test_it_lists_layers_without_the_data(cli):
    listed = json.loads(
        cli(
            "layers",
            "--config",
            "resnet18-cifar10",
            "--set",
            "dsbatch.cuts=[6]",
            "--json",
            env=environment(1),
        ).stdout
    )
    assert [layer["stage"] for layer in listed["layers"]] == [0] * 6 + [1] * 4
    assert sum(layer["parameters"] for layer in listed["layers"]) == 11_181_642
    assert (listed["layers"][0]["output_shapes"], listed["layers"][0]["output_bytes"]) == (
        [[64, 8, 8]],
        16384,
    )


def test_stages_that_the_job_leaves_open_are_marked_as_an_estimate(cli):
    names = "dsbatch.model=tests.models.zoo:frozen", "dsbatch.dataset=tests.models.zoo:masked_data"
    shown = cli(
        "layers", "--config", "resnet18-mnist", "--set", names[0], "--set", names[1], env=environment(1)
    ).stdout
    assert "frozen" in shown and "an estimate" in shown
