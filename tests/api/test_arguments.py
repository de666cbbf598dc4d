"""What people pass to the public names: the natural works, and the rest is an InputError that says what to pass."""

from pathlib import Path

import numpy as np
import pytest
from support.ours import losses, tuned
from support.rows import picture, row

from mlx_vlmtrain import Callback, Collator, InputError, LossTerm, Model, TrainConfig, Trainer, export_adapter, load

PICTURE = picture(56, 56)
ROWS = [row([picture(56, 56, seed), "Colour?"], answer) for seed, answer in enumerate(["red", "blue"])]
CAPTIONS = [{"image": item["images"][0], "caption": answer} for item, answer in zip(ROWS, ["red", "blue"])]
PAIR = {"image": ROWS[0]["images"][0], "question": "Colour?", "chosen": "red", "rejected": "a blue dog"}
MISUSES = {
    "TrainConfig(epoch=2)": "Did you mean epochs?",
    "TrainConfig(2)": "positional",
    "TrainConfig(seed=None)": "seed must be a whole number",
    "Trainer(folder)": "missing a required argument: 'data'",
    "Trainer(rows, folder)": "model must be text or a path",
    "Trainer(model, rows)": "save_adapter",
    "Trainer(model.network, rows)": "model must be text or a path",
    "Trainer(folder, None)": "list of dicts",
    "Trainer(folder, rows, 'run.yaml')": "a TrainConfig, or a dict",
    "Trainer(folder, rows, TrainConfig)": "a TrainConfig, or a dict",
    "Trainer(folder, rows, {'epoch': 2})": "Did you mean epochs?",
    "Trainer(folder, rows, epochs=2)": "It takes model, data, config",
    "Trainer(folder, rows, callbacks=[print])": "subclass of Callback",
    "Trainer(folder, rows, callbacks=[Callback])": "an instance",
    "Trainer(folder, rows, loss_terms=[lambda row: 0])": "subclass of LossTerm",
    "Trainer(folder, rows, loss_terms=[LossTerm()]).train()": "needs a __call__",
    "Trainer(folder, rows).row('first')": "index must be a whole number",
    "Trainer(folder, rows).evaluate()": "Call train()",
    "Model(folder)": "Use load(",
    "load()": "Give model",
    "load(3)": "model must be text or a path",
    "load(folder, adapter=folder)": "Did you mean adapter_path?",
    "load(folder, max_image_tokens='many')": "must be a whole number",
    "load(folder, max_image_tokens=-1)": "at least 1",
    "load(folder, quantization_bits=7)": "one of 4, 8",
    "load(folder, dtype=np.float16)": "dtype must be text",
    "model.generate()": "Give prompt",
    "model.generate(picture, 'Colour?')": "text, or a list of messages",
    "model.generate(['Colour?', 'Size?'])": "text, or a list of messages",
    "model.generate(rows[0]['messages'], picture)": "last message",
    "model.generate([{'role': 'user'}])": "The prompt cannot be used",
    "model.generate('Colour?', image=picture)": "Did you mean images?",
    "model.generate('Colour?', images=3)": "is not an image",
    "model.generate('Colour?', max_new_tokens=3)": "Did you mean max_tokens?",
    "model.generate('Colour?', max_tokens=None)": "max_tokens must be a whole number",
    "model.generate('Colour?', temperature='hot')": "temperature must be a number",
    "model.generate('Colour?', system=['a'])": "system must be text",
    "model.stream('Colour?', typical_p=0.9)": "typical_p",
    "model.evaluate()": "Give data",
    "model.evaluate(rows, max_rows=0.5)": "max_rows must be a whole number",
    "model.evaluate(rows, metrics=[len])": "map names to functions",
    "model.evaluate(rows, max_tokens=1).save_predictions('no/such.jsonl')": "folder that does not exist",
    "model.target_losses(rows)": "Collator(model)(rows)",
    "model.save_adapter(None)": "path must be text or a path",
    "model.save_adapter(folder / 'config.json')": "is a file",
    "model.add_adapters(8)": "a TrainConfig, or a dict",
    "Collator(folder)": "what load() returns",
    "Collator(model)([])": "no rows",
    "Collator(model)(7)": "list of dicts",
    "export_adapter(model, 'hf', 'out')": "adapter_path must be text or a path",
    "export_adapter('run', 'hf')": "output_path",
}


@pytest.fixture(scope="module")
def model(tiny):
    return tuned(tiny("qwen2_vl"))


@pytest.mark.parametrize("code", MISUSES)
def test_a_misuse_is_an_input_error_with_the_fix(tiny, model, code):
    public = (Callback, Collator, LossTerm, Model, TrainConfig, Trainer, export_adapter, load)
    names = {"folder": tiny("qwen2_vl"), "model": model, "rows": ROWS, "picture": PICTURE, "np": np}
    with pytest.raises(InputError) as caught:
        eval(code, names | {value.__name__: value for value in public})
    assert MISUSES[code] in str(caught.value)


def test_a_dict_is_a_config_and_one_callback_is_a_list(tiny):
    steps = []

    class Counting(Callback):
        def on_update(self, metrics):
            steps.append(metrics["step"])

    trainer = Trainer(tiny("qwen2_vl"), ROWS, {"iters": 2, "lora-rank": 2}, callbacks=Counting())
    trainer.train()
    assert steps == [1, 2]
    assert trainer.config == Trainer(tiny("qwen2_vl"), ROWS, TrainConfig(iters=2, lora_rank=2)).config


def test_messages_are_a_prompt(model):
    plain = model.generate("Colour?", PICTURE, system="Be brief.", max_tokens=np.int64(6))
    parts = [{"type": "image", "image": PICTURE}, {"type": "text", "text": "Colour?"}]
    inline = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": parts}]
    assert model.generate(inline, max_tokens=6.0) == plain
    assert model.generate({"role": "user", "content": "Colour?"}, [PICTURE], system="Be brief.", max_tokens=6) == plain
    history = [*inline, {"role": "assistant", "content": "red"}, {"role": "user", "content": "Sure?"}]
    scored = model.evaluate([{"messages": [*history, {"role": "assistant", "content": "yes"}]}], max_tokens=6)
    assert model.generate(history, None, max_tokens=6) == scored.predictions[0].answers["tuned"] != plain


def test_the_collator_takes_captions_as_a_trainer_does(tiny, model):
    expected = Collator(model)(ROWS).tokens.tolist()
    assert Collator(model, {"prompt": "Colour?"})(CAPTIONS).tokens.tolist() == expected
    Trainer(tiny("qwen2_vl"), CAPTIONS, {"prompt": "Colour?", "iters": 1, "output_path": "run"}).train()
    assert Collator(load(adapter_path="run"))(CAPTIONS).tokens.tolist() == expected
    assert Collator(model)(ROWS[0]).tokens.tolist() == Collator(model)(ROWS[:1]).tokens.tolist()


def test_the_collator_gives_both_sides_of_a_pair(model, capsys):
    sides = [row([PAIR["image"], "Colour?"], PAIR[side]) for side in ("chosen", "rejected")]
    batch = Collator(model, {"algorithm": "dpo"})([PAIR])
    np.testing.assert_array_equal(model.target_losses(batch), losses(model, sides))
    assert batch.target_offsets == (0, len(losses(model, sides[:1])), len(batch.labels))
    assert "rejected" not in capsys.readouterr().err
    assert Collator(model)([PAIR]).labels.tolist() == batch.labels.tolist()
    assert "would train the rejected answer" in capsys.readouterr().err


def test_an_adapter_is_saved_under_the_home_folder(model, monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    model.save_adapter("~/mine")
    assert Path("mine/adapters.safetensors").exists()
