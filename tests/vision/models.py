"""Tiny models that see, and transformers' own answers for them."""

import copy
import functools
import io
import types

import numpy as np
import torch
import transformers
from PIL import Image

from tests import tiny
from tests.families.cases import CASES as TEXT_CASES

VOCAB = 304
SIGLIP = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
QWEN = {"hidden_size": 16, "intermediate_size": 24, "depth": 3, "num_heads": 2, "patch_size": 4}
QWEN |= {"out_hidden_size": 64, "num_position_embeddings": 16}
HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
QWEN_PIXELS = HALVES | {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 1 << 24}}
GEMMA4 = SIGLIP | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 4, "position_embedding_size": 256}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}}
BIDIRECTIONAL = {"use_bidirectional_attention": "vision", "pad_token_id": 7}
# The whole model's type, the text model's case and its changes, the tower's config, the rest, and the processor's.
CASES = {
    "idefics3": (
        "idefics3",
        ("llama", {"hidden_size": 64}),
        SIGLIP | {"image_size": 16, "patch_size": 4},
        {"scale_factor": 2},
        HALVES | {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}},
    ),
    "gemma3": (
        "gemma3",
        ("gemma3", {}),
        SIGLIP | {"image_size": 48, "patch_size": 2, "vision_use_head": False},
        {"mm_tokens_per_image": 36},
        HALVES | {"size": {"height": 48, "width": 48}, "image_seq_length": 36},
    ),
    "gemma4 small": (
        "gemma4",
        ("gemma4 small", {"vocab_size_per_layer_input": VOCAB, "pad_token_id": 0}),
        GEMMA4 | {"use_clipped_linears": True},
        {},
        {"patch_size": 4},
    ),
    "gemma4 large": ("gemma4", ("gemma4 moe", BIDIRECTIONAL), GEMMA4 | {"standardize": True}, {}, {"patch_size": 4}),
    "gemma4 unified": (
        "gemma4_unified",
        ("gemma4 unified", BIDIRECTIONAL),
        {"patch_size": 2, "mm_embed_dim": 16, "output_proj_dims": 16},
        {},
        {"patch_size": 6, "pooling_kernel_size": 1, "max_soft_tokens": 70},
    ),
    "qwen3-vl": (
        "qwen3_vl",
        ("qwen3_vl_text", {"hidden_size": 64, "head_dim": 16, "num_hidden_layers": 3} | MROPE),
        QWEN | {"deepstack_visual_indexes": [1, 2]},
        {},
        QWEN_PIXELS,
    ),
    "qwen3.5": ("qwen3_5", ("qwen3.5", {}), QWEN, {}, QWEN_PIXELS),
    "mistral3": (
        "mistral3",
        ("ministral3", {}),
        SIGLIP
        | {"model_type": "pixtral", "image_size": 32, "patch_size": 4, "hidden_act": "silu", "num_hidden_layers": 3},
        {},
        {"size": {"longest_edge": 32}, "patch_size": 4},
    ),
}
# By the start of the model's type: the processor's two classes, and the tokens. The first is at an image's positions.
_FAMILIES = {
    "idefics3": ("Idefics3", "Idefics3", ["<image>", "<fake_token_around_image>", "<global-img>"]),
    "gemma3": ("Gemma3", "Gemma3", ["<image_soft_token>", "<start_of_image>", "<end_of_image>"]),
    "gemma4": ("Gemma4", "Gemma4", ["<|image|>", "<|image>", "<image|>"]),
    "qwen3": ("Qwen3VL", "Qwen2VL", ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"]),
    "mistral3": ("Pixtral", "Pixtral", ["[IMG]", "[IMG_BREAK]", "[IMG_END]"]),
}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else 'IMAGE' }}{% endfor %}{% endif %}"
    "{% for c in m.tool_calls or [] %}{{ c.function.arguments | tojson }}{% endfor %}{% endfor %}[assistant]"
)


def picture(seed, width=40, height=24):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def file_of(image, kind="PNG", **options):
    data = io.BytesIO()
    image.save(data, kind, **options)
    return data.getvalue()


def question(*parts):
    """Each part is a text or an image."""
    content = [{"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x} for x in parts]
    return [{"role": "user", "content": content}]


def _pixtral_tokens(fields, pixels, index):
    """Pixtral's processor cannot even be imported without torchvision."""
    height, width = pixels["image_sizes"][index]
    return "[IMG_BREAK]".join(["[IMG]" * (width // 8)] * (height // 8)) + "[IMG_END]"


class Seeing:
    def __init__(self, case):
        self.kind, (text, changes), vision, rest, self.pixel_settings = CASES[case]
        self._name, image_processor, self.marks = next(own for key, own in _FAMILIES.items() if key in self.kind)
        self._image_processor = getattr(transformers, f"{image_processor}ImageProcessorPil")(**self.pixel_settings)
        self.tokenizer = tiny.byte_tokenizer()
        self.tokenizer.add_special_tokens({"additional_special_tokens": self.marks})
        self.image_id = self.tokenizer.convert_tokens_to_ids(self.marks[0])
        image, start, end = self.marks
        self.placeholder = start if self.kind == "gemma3" else image
        written = start + image + end if self._name == "Qwen3VL" else self.placeholder
        self.tokenizer.chat_template = TEMPLATE.replace("IMAGE", written)

        family, usual = TEXT_CASES.get(text, (text, {}))
        self.text_changes = usual | changes | {"vocab_size": VOCAB}
        config = transformers.AutoConfig.for_model(
            self.kind,
            text_config=tiny.config_of(family, **copy.deepcopy(self.text_changes)).to_dict(),
            vision_config=vision | {"initializer_range": 0.2},
            **{"image_token_index" if self.kind in ("gemma3", "mistral3") else "image_token_id": self.image_id},
            **rest,
        )
        torch.manual_seed(0)
        self.model = tiny.randomized(transformers.AutoModelForImageTextToText.from_config(config))
        for name, buffer in self.model.named_buffers():
            if name.endswith(("put_max", "put_min")):
                buffer.fill_(1.5 if name.endswith("max") else -1.5)

    def save(self, folder):
        self._image_processor.save_pretrained(folder)
        return tiny.save(self.model, folder, self.tokenizer)

    def inputs(self, messages):
        """The prompt's tokens and the images' tensors, as transformers' processor has them."""
        images = [part["image"] for part in messages[0]["content"] if part["type"] == "image"]
        more = {"Idefics3": {"return_row_col_info": True}, "Pixtral": {"patch_size": 8}}.get(self._name, {})
        pixels = self._image_processor([images] if self._name == "Idefics3" else images, return_tensors="pt", **more)
        # Several of the processors cannot be made without torchvision, so a stand-in has their fields.
        image, start, end = self.marks
        fields = types.SimpleNamespace(
            **dict.fromkeys(["fake_image_token", "boi_token"], start),
            **dict.fromkeys(["global_image_tag", "eoi_token"], end),
            image_token=image,
            image_seq_len=4,
            full_image_sequence=f"\n\n{start}{image * 36}{end}\n\n",
            image_processor=self._image_processor,
        )
        is_pixtral = self._name == "Pixtral"
        replace = _pixtral_tokens if is_pixtral else getattr(transformers, f"{self._name}Processor").replace_image_token
        text, *others = self.tokenizer.apply_chat_template(messages, tokenize=False).split(self.placeholder)
        text += "".join(replace(fields, pixels, index) + after for index, after in enumerate(others))
        unused = ("rows", "cols", "num_crops", "num_soft_tokens_per_image")
        tensors = {name: torch.as_tensor(value) for name, value in pixels.items() if name not in unused}
        return self.tokenizer.encode(text, add_special_tokens=False), tensors

    def logits(self, ids, tensors):
        key = {"Gemma3": "token_type_ids", "Gemma4": "mm_token_type_ids", "Qwen3VL": "mm_token_type_ids"}.get(
            self._name
        )
        kinds = {key: (ids == self.image_id).int()} if key else {}
        if self.kind == "gemma4_unified":  # its `forward` alone would also let the full layers see ahead
            embedded = self.model.get_input_embeddings()(ids)
            masks = self.model.create_masks_for_generate(self.model.config, embedded, None, None, None, **kinds)
            kinds["attention_mask"] = masks
        return self.model(ids, **tensors, **kinds, use_cache=False).logits[0]


seeing = functools.cache(Seeing)
