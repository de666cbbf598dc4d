"""LoRA with transformers and PEFT, as one would write it: padded batches, and the loss on answers only."""

import argparse
import json
import random
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor, BatchFeature, ProcessorMixin

IGNORED = -100


def collate(processor: ProcessorMixin, rows: list[dict]) -> BatchFeature:
    batch = processor(
        text=[processor.apply_chat_template(row["messages"]) for row in rows],
        images=[[Image.open(file) for file in row["images"]] for row in rows],
        padding=True,
        padding_side="right",
        return_tensors="pt",
    )
    labels = torch.full_like(batch["input_ids"], IGNORED)
    for index, row in enumerate(rows):
        # The answer is measured in text alone, so that no image is preprocessed twice.
        whole = processor.apply_chat_template(row["messages"])
        prompt = processor.apply_chat_template(row["messages"][:-1], add_generation_prompt=True)
        answer_tokens = len(processor.tokenizer.encode(whole)) - len(processor.tokenizer.encode(prompt))
        end = int(batch["attention_mask"][index].sum())
        labels[index, end - answer_tokens : end] = batch["input_ids"][index, end - answer_tokens : end]
    batch["labels"] = labels
    return batch


def train(args: argparse.Namespace) -> None:
    device = "mps" if torch.backends.mps.is_available() else "cpu"
    processor = AutoProcessor.from_pretrained(args.model)
    base = AutoModelForImageTextToText.from_pretrained(args.model, dtype="auto")
    lora = LoraConfig(r=args.lora_rank, lora_alpha=args.lora_alpha, target_modules=r".*text_model\.layers\..*_proj")
    model = get_peft_model(base, lora).to(device).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-5)
    rows = [json.loads(line) for line in args.data.read_text().splitlines()]

    args.output_path.mkdir(parents=True)
    with (args.output_path / "metrics.jsonl").open("w") as metrics:
        for epoch in range(args.epochs):
            random.Random(epoch).shuffle(rows)
            for start in range(0, len(rows), args.batch_size):
                batch = collate(processor, rows[start : start + args.batch_size]).to(device)
                loss = model(**batch, use_cache=False).loss
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                step = {
                    "loss": loss.item(),
                    "tokens": int((batch["labels"] != IGNORED).sum()),
                    "sequences": len(batch["input_ids"]),
                    "image_tokens": int((batch["input_ids"] == base.config.image_token_id).sum()),
                }
                print(json.dumps(step), file=metrics)
    model.save_pretrained(args.output_path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--model", "--data", "--output-path"):
        parser.add_argument(flag, type=Path, required=True)
    for flag in ("--epochs", "--batch-size", "--lora-rank", "--lora-alpha"):
        parser.add_argument(flag, type=int, required=True)
    train(parser.parse_args())
