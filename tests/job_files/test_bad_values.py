"""Values that no job has are refused, with the place, the cause and the fix."""

import json

import pytest

from dsbatch.errors import UnreadableError
from dsbatch.fit.hugging_face.job import fit_job
from dsbatch.fit.hugging_face.workload import Given
from dsbatch.job_files.layout import Layout
from dsbatch.job_files.syntax.reading import read_document
from dsbatch.models.config_sizes import check_model_sizes
from tests.job_files.megatron.launches import MEGATRON, messages

LONG = "x" * 100_000
FILES = {
    "strbomb.yaml": (f"s: &s {LONG}\nl: [{','.join(['*s'] * 4000)}]", "aliases expand to more than 2 MiB"),
    "keybomb.yaml": (f"s: &s {LONG}\nl: [{','.join(['{*s : 1}'] * 99)}]", "aliases expand"),
    "inttag.yaml": ("x: !!int ''", ":2: '' is not a whole number"),
    "floattag.yaml": ("x: !!float ''", ":2: '' is not a number"),
    "booltag.yaml": ("x: !!bool maybe", ":2: 'maybe' is not true or false"),
    "binary.yaml": ("x: 0b_", ":2: '0b_' is not a whole number"),
    "hex.yaml": (f"x: 0x{'f' * 9000}", ":2: This number has more than 100 digits"),
    "lrhuge.yaml": (f"learning_rate: 1{'0' * 400}", ":2: This number has more than 100 digits"),
    "base60.yaml": (f"x: 1{':1' * 9000}", ":2: This number has more than 100 digits"),
    "escape.yaml": ('x: "\\UFFFFFFFF"', "This is not YAML"),
    "merge.yaml": ("<<: 3", ":2: << merges only sections"),
    "documents.yaml": ("---\nx: 1", ":2: A second YAML document"),
    "lrhuge.json": (f"optimizer: {{params: {{lr: [1{'0' * 400}]}}}}", ":2: This number has more than 100"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_is_refused(write, name):
    text, message = FILES[name]
    with pytest.raises(UnreadableError, match=message):
        read_document(str(write(f"train_batch_size: 8\n{text}\n", name)))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"num_hidden_layers": -3}, "num_hidden_layers -3, and no model has that number of layers"),
        ({"text_config": {"n_layer": 0}}, "text_config.n_layer 0"),
        ({"num_hidden_layers": 10**9}, "more than 256 layers"),
        ({"num_labels": 10**9}, "more than 100,000 labels"),
        ({"num_labels": 1e9}, "more than 100,000 labels"),
        ({"num_local_experts": 10**9}, "more than 65,536 experts"),
        ({"num_attention_heads": 0}, "number of heads"),
        ({"vocab_size": float("nan")}, "number of tokens"),
    ],
)
def test_a_model_is_refused_before_it_is_traced(write, content, message):
    given = Given(str(write(json.dumps(content), "config.json").parent), seq_length=128)
    with pytest.raises(UnreadableError, match=message):
        fit_job(read_document(str(write({"train_batch_size": 8}))), Layout(8), given)


@pytest.mark.parametrize(
    "flag",
    [
        "--num-layers -3",
        "--num-layers 1000000000",
        "--vocab-size -3",
        "--num-classes 1e9",
        "--mtp-num-layers -3",
    ],
)
def test_a_megatron_model_is_refused_once(flag):
    [message] = messages(f"{MEGATRON.format(8)} --micro-batch-size 1 {flag}")
    assert message.startswith('{} is "{}"'.format(*flag.split()))


def test_an_index_or_a_label_is_not_a_size():
    content = {"vision_feature_layer": -2, "num_nextn_predict_layers": 0, "label2id": {"player": 700}}
    check_model_sizes("model", content)
