"""Jobs for Hugging Face's Trainer on images, whose samples are raw until they are collated."""

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from tests.launched.trainer_jobs import SIZES, WORDS, texts

IMAGE, IMAGE_START = WORDS, WORDS + 1
TEXT = SIZES | {
    "vocab_size": WORDS + 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
}


class InOrder(transformers.Trainer):
    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)


def with_images(make_image, count=36):
    """Each batch of three has an image, as ZeRO needs in the unmodified job. Some samples have two."""
    generator = torch.Generator().manual_seed(0)
    counts = ((number % 3 == 0) + (number % 9 == 0) for number in range(count))
    return [
        {"text": text, "images": [make_image(len(text), generator) for _ in range(images)]}
        for text, images in zip(texts(count), counts, strict=True)
    ]


def text_batch(samples, tokens_of):
    rows = [
        [token for image in sample["images"] for token in (IMAGE_START, *[IMAGE] * tokens_of(image))]
        + sample["text"]
        for sample in samples
    ]
    tokens = pad_sequence(list(map(torch.tensor, rows)), batch_first=True)
    labels = tokens.masked_fill((tokens == 0) | (tokens >= WORDS), -100)
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long(), "labels": labels}


def trainer_of(arguments, make_model, collate, data):
    arguments = transformers.TrainingArguments(**arguments, remove_unused_columns=False)
    torch.manual_seed(0)
    model = make_model()
    model.config.keys_to_ignore_at_inference = ["past_key_values", "image_outputs", "rope_deltas"]
    model.config.get_text_config().use_cache = False
    return InOrder(model, arguments, collate, train_dataset=data, eval_dataset=data[:12])


def llava(arguments):
    def model():
        vision = transformers.CLIPVisionConfig(**SIZES, image_size=32, patch_size=16)
        config = transformers.LlavaConfig(
            vision_config=vision,
            text_config=transformers.LlamaConfig(**TEXT),
            image_token_index=IMAGE,
            vision_feature_layer=-1,
        )
        made = transformers.LlavaForConditionalGeneration(config)
        for name, weight in made.named_parameters():
            weight.requires_grad_("post_layernorm" not in name)  # It is not used.
        return made

    def collate(samples):
        images = [image for sample in samples for image in sample["images"]]
        return text_batch(samples, lambda _: 4) | ({"pixel_values": torch.stack(images)} if images else {})

    data = with_images(lambda _, generator: torch.randn(3, 32, 32, generator=generator))
    return trainer_of(arguments, model, collate, data)


def qwen2_vl(arguments):
    """An image has 2 × 2, 2 × 4 or 2 × 6 patches, and a token for every four."""

    def model():
        rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 1e4}
        vision = {"depth": 1, "embed_dim": 16, "hidden_size": 16, "num_heads": 2, "patch_size": 8}
        tokens = {"image_token_id": IMAGE, "vision_start_token_id": IMAGE_START, "video_token_id": WORDS + 2}
        text = TEXT | {"rope_parameters": rope, "bos_token_id": 1, "eos_token_id": 1}
        config = transformers.Qwen2VLConfig(text_config=text, vision_config=vision, **tokens)
        return transformers.Qwen2VLForConditionalGeneration(config)

    def collate(samples):
        batch = text_batch(samples, lambda image: len(image) // 4)
        batch["mm_token_type_ids"] = (batch["input_ids"] == IMAGE).long()
        if images := [image for sample in samples for image in sample["images"]]:
            batch["pixel_values"] = torch.cat(images)
            batch["image_grid_thw"] = torch.tensor([[1, 2, len(image) // 2] for image in images])
        return batch

    data = with_images(lambda number, generator: torch.randn(4 * (1 + number % 3), 384, generator=generator))
    return trainer_of(arguments, model, collate, data)


def vit(arguments):
    def model():
        config = transformers.ViTConfig(**SIZES, image_size=8, patch_size=4, num_labels=3)
        return transformers.ViTForImageClassification(config)

    images = torch.randn(29, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    data = [{"pixel_values": image, "labels": number % 3} for number, image in enumerate(images)]
    return trainer_of(arguments, model, transformers.default_data_collator, data)
