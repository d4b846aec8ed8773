"""Models that are named as `timm:NAME` or `hf:ID`."""

import pytest
import torch
import transformers

import dsbatch
from dsbatch.errors import DsbatchError
from dsbatch.models.layers import unsplit_state
from dsbatch.models.tracing.convert import convert
from tests.models.test_lazy_model import IMAGE, built, lazy_model_of

TOKENS = torch.arange(10).view(2, 5)
SMALL = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 14, "num_attention_heads": 2}


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **SMALL))


@pytest.mark.parametrize("name", ["timm:resnet10t", "timm:test_vit"])
def test_a_timm_model_has_the_jobs_classes_and_image_size(name):
    chain, whole = built(lazy_model_of(name, 7, seed=0)).eval(), dsbatch.build_model(name, 7).eval()
    whole.load_state_dict(unsplit_state(chain), strict=True)
    images = torch.randn(5, 3, 32, 32)
    assert (
        len(chain) > 4
        and chain(images).shape == (5, 7)
        and torch.allclose(chain(images), whole(images), atol=1e-6)
    )


def test_a_llama_is_cut_at_its_blocks_and_keeps_its_use_cache():
    model = llama()
    names = [[each[0] for each in plan.names.values() if each] for plan in convert(model, TOKENS, "llama")]
    assert len(names) == 16 and all(f"model.layers.{index}" in names[1 + index] for index in range(14))
    assert model.config.use_cache


def test_a_language_model_keeps_its_saved_weights_in_fp32(tmp_path):
    saved = llama().bfloat16()
    saved.save_pretrained(tmp_path)
    chain = built(lazy_model_of(f"hf:{tmp_path}", 10, seed=0, example=TOKENS)).eval()
    assert torch.allclose(chain(TOKENS), saved.float().eval()(TOKENS).logits, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "sizes", "example"),
    [("ViT", {"image_size": 32}, IMAGE), ("Bert", {"vocab_size": 32}, TOKENS)],
)
def test_an_encoder_gets_a_head_with_the_jobs_classes(tmp_path, kind, sizes, example):
    saved = getattr(transformers, f"{kind}Model")(getattr(transformers, f"{kind}Config")(**SMALL, **sizes))
    saved.save_pretrained(tmp_path)
    chain = built(lazy_model_of(f"hf:{tmp_path}", 7, seed=0, example=example))
    assert chain(example).shape == (len(example), 7)
    name, first = next(saved.named_parameters())
    assert torch.equal(unsplit_state(chain)[f"{kind.lower()}.{name}"], first)


def test_a_factory_in_the_users_own_module_named_hf_still_works(tmp_path, monkeypatch):
    (tmp_path / "hf.py").write_text("import torch\ndef model(): return torch.nn.Conv2d(3, 5, 32)")
    monkeypatch.syspath_prepend(tmp_path)
    assert built(lazy_model_of("hf:model", 5, seed=0))(IMAGE).shape == (1, 5, 1, 1)


def test_a_name_that_is_no_model_gets_the_cause(tmp_path):
    transformers.T5Config().save_pretrained(tmp_path)
    with pytest.raises(DsbatchError, match="is a t5 model"):
        dsbatch.build_model(f"hf:{tmp_path}")
    with pytest.raises(DsbatchError, match='Did you mean "resnet18"'):
        dsbatch.build_model("timm:resnet_18")
