"""Answer for some pictures with `mlx_vlm.batch_generate`: MODEL FOLDER PROMPT MAX_TOKENS OUTPUT."""

import json
import sys
from pathlib import Path

import mlx_vlm

if __name__ == "__main__":
    name, folder, prompt, max_tokens, output = sys.argv[1:]
    model, processor = mlx_vlm.load(name)
    images = sorted(map(str, Path(folder).glob("*.png")))
    reply = mlx_vlm.batch_generate(model, processor, images, prompts=[prompt] * len(images), max_tokens=int(max_tokens))
    Path(output).write_text("".join(json.dumps({"answer": text.strip()}) + "\n" for text in reply.texts))
