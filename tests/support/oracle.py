"""This module computes reference results with transformers alone, one unpadded conversation at a time."""

import json
from pathlib import Path

import torch
import transformers
from transformers import AutoModelForImageTextToText, AutoTokenizer, Qwen2VLImageProcessorPil

from support.families import module_of

# Named classes, because importing mlx-vlm makes AutoProcessor return its own.
_PROCESSORS = {"idefics3": "Idefics3Processor", "idefics2": "Idefics2Processor", "llava": "LlavaProcessor"}
_END_OF_TURN = {"idefics3": "<end_of_utterance>", "idefics2": "<end_of_utterance>", "llava": "</s>"}
# SmolVLM2's own processor needs torchvision, and adds only video to this one.
_PROCESSORS["smolvlm"], _END_OF_TURN["smolvlm"] = _PROCESSORS["idefics3"], _END_OF_TURN["idefics3"]


class Oracle:
    """Runs a checkpoint in transformers. Keywords override its image settings, and `model` may become a PEFT model."""

    processor_name = turn_end = None  # for a family's subclass to set

    def __new__(cls, folder, **image_processor_kwargs):
        model_type = json.loads((Path(folder) / "config.json").read_text())["model_type"]
        return super().__new__(getattr(module_of(model_type), "Oracle", cls))

    def __init__(self, folder, **image_processor_kwargs):
        self.model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()
        self.family, self.processor = self.model.config.model_type, None
        self.load_processors(folder, **image_processor_kwargs)
        self.end_of_turn = self.tokenizer.convert_tokens_to_ids(end_of_turn(self.family))

    @property
    def closing_marks(self):
        """Returns how many tokens after an image's last placeholder belong to the image."""
        return 0 if self.family == "llava" else 1

    def load_processors(self, folder, **changes):
        if name := self.processor_name or _PROCESSORS.get(self.family):
            self.processor = getattr(transformers, name).from_pretrained(folder)
            self.tokenizer = self.processor.tokenizer
            self.image_processor = type(self.processor.image_processor).from_pretrained(folder, **changes)
            self.processor.image_processor = self.image_processor
            return
        # Qwen's processors cannot be built without torchvision.
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        if size := changes.pop("size", None):
            # A checkpoint's own min_pixels and max_pixels would silently win over `size`.
            changes |= {"min_pixels": size["shortest_edge"], "max_pixels": size["longest_edge"]}
        self.image_processor = Qwen2VLImageProcessorPil.from_pretrained(folder, **changes)

    def render(self, messages, add_generation_prompt=False):
        if self.family == "llava":
            messages = [_with_eos(turn) if turn["role"] == "assistant" else turn for turn in messages]
        options = {"enable_thinking": False} if self.family.startswith("qwen3_5") else {}
        return (self.processor or self.tokenizer).apply_chat_template(
            messages, tokenize=False, add_generation_prompt=add_generation_prompt, **options
        )

    def encode(self, messages, images, add_generation_prompt=False):
        """Returns the model's inputs for a batch of one. Images beyond those the messages mention are left out."""
        images = list(images)[: sum(part["type"] == "image" for turn in messages for part in turn["content"])]
        return self.process(self.render(messages, add_generation_prompt), images)

    def process(self, text, images):
        if self.processor is None:
            return self._encode_qwen(text, images)
        return dict(self.processor(text=[text], images=[images] if images else None, return_tensors="pt"))

    def _encode_qwen(self, text, images):
        pad = "<|image_pad|>"
        pixels = dict(self.image_processor(images=images, return_tensors="pt")) if images else {}
        counts = [int(grid.prod()) // self.image_processor.merge_size**2 for grid in pixels.get("image_grid_thw", [])]
        text = "".join(piece + pad * count for piece, count in zip(text.split(pad), [*counts, 0], strict=True))
        inputs = dict(self.tokenizer([text], return_tensors="pt"))
        is_image = inputs["input_ids"] == self.tokenizer.convert_tokens_to_ids(pad)
        return inputs | pixels | {"mm_token_type_ids": is_image.long()}

    def turns(self, row):
        """Returns the inputs and the index of the first target for each assistant turn, as it is generated."""
        messages, images = row["messages"], row.get("images", [])
        turns = []
        for index, turn in enumerate(messages):
            if turn["role"] != "assistant":
                continue
            prompt = self.encode(messages[:index], images, add_generation_prompt=True)["input_ids"][0].tolist()
            inputs = self.encode(messages[: index + 1], images)
            ids = inputs["input_ids"][0].tolist()
            assert ids[: len(prompt)] == prompt, "the generation prompt's tokens do not begin the finished turn"
            end = len(ids) - ids[::-1].index(self.end_of_turn)
            for key in inputs.keys() & {"input_ids", "attention_mask", "mm_token_type_ids", "token_type_ids"}:
                inputs[key] = inputs[key][:, :end]
            turns.append((inputs, len(prompt)))
        return turns

    def row_loss(self, row):
        """Returns the summed negative log-likelihood of a row's targets, and their number."""
        total, count = 0, 0
        for inputs, first in self.turns(row):
            targets = inputs["input_ids"][0, first:]
            logits = self.forward(inputs)[first - 1 : -1]
            total = total + torch.nn.functional.cross_entropy(logits, targets, reduction="sum")
            count += len(targets)
        return total, count

    def loss(self, rows):
        totals, counts = zip(*map(self.row_loss, rows))
        return sum(totals) / sum(counts)

    @torch.no_grad()
    def logits(self, messages, images, add_generation_prompt=False):
        """Returns a (tokens, vocabulary) tensor."""
        return self.forward(self.encode(messages, images, add_generation_prompt))

    def greedy(self, messages, images, n):
        """Returns at most `n` new tokens, without the one that ends the turn."""
        configured = self.model.generation_config.eos_token_id
        stops = {self.end_of_turn, self.tokenizer.eos_token_id}
        stops |= set(configured if isinstance(configured, list) else [configured]) - {None}
        inputs = self.encode(messages, images, add_generation_prompt=True)
        self._forget_positions()
        output = self.model.generate(
            **inputs, max_new_tokens=n, do_sample=False, repetition_penalty=1.0, eos_token_id=sorted(stops)
        )
        return [token for token in output[0, inputs["input_ids"].shape[1] :].tolist() if token not in stops]

    def forward(self, inputs):
        self._forget_positions()
        return self.model(**inputs, use_cache=False).logits[0]

    def _forget_positions(self):
        # Qwen models keep the last image row's position offset, which must not reach a text-only row.
        for module in self.model.modules():
            if "rope_deltas" in vars(module):
                module.rope_deltas = None


def end_of_turn(family):
    own = getattr(module_of(family.partition("-")[0]), "Oracle", Oracle).turn_end
    return own or _END_OF_TURN.get(family, "<|im_end|>")


def _with_eos(turn):
    *parts, last = turn["content"]
    return turn | {"content": [*parts, last | {"text": last["text"] + "</s>"}]}
