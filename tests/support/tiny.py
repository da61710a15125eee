"""The examples' tiny model, and what the tests do with it."""

import json
from pathlib import Path

from examples.tiny import CHAT_TEMPLATE, SOUNDS, make_data, make_model

__all__ = ["SOUNDS", "make_data", "make_model"]


def chat(question, answer, system=None):
    turns = {"system": system} if system else {}
    turns |= {"user": question, "assistant": answer}
    return {"messages": [{"role": role, "content": content} for role, content in turns.items()]}


def write_rows(folder="data", **splits):
    """Write each split as JSON Lines. A row that is a string is written as it is."""
    Path(folder).mkdir(exist_ok=True)
    for name, rows in splits.items():
        lines = (row if isinstance(row, str) else json.dumps(row) for row in rows)
        Path(folder, f"{name}.jsonl").write_text("".join(f"{line}\n" for line in lines))


def write_plain_text(folder="data"):
    """Rows with no prompt, on which a few steps are enough to beat the base, the only control."""
    rows = [{"text": f"the {n} cats say meow"} for n in range(48)]
    write_rows(folder, train=rows[:32], valid=rows[32:40], test=rows[40:])


def same_weights(first, second, name="adapters.safetensors"):
    return Path(first, name).read_bytes() == Path(second, name).read_bytes()


def validation_loss(tiny, adapter):
    """Measured by stock mlx-lm, on a model loaded afresh."""
    from types import SimpleNamespace

    from mlx_lm import load
    from mlx_lm.tuner.datasets import CacheDataset, load_local_dataset
    from mlx_lm.tuner.trainer import evaluate

    model, tokenizer = load(str(tiny / "model"), adapter_path=str(adapter))
    _, valid, _ = load_local_dataset(tiny / "data", tokenizer, SimpleNamespace())
    return evaluate(model, CacheDataset(valid), batch_size=4, num_batches=-1)


def one_at_a_time(model, adapter, rows, *, masked=False, limit=2048):
    """Each row's summed loss, tokens and correct tokens, with no batch and no padding."""
    import mlx.core as mx
    import numpy as np
    from mlx_lm import load

    model, tokenizer = load(str(model), adapter_path=adapter and str(adapter))
    scores = []
    for line in Path(rows).read_text().splitlines():
        row = json.loads(line)
        prompt = None
        if "text" in row:
            tokens = [*tokenizer.encode(row["text"]), tokenizer.eos_token_id][:limit]
        else:
            tokens = tokenizer.apply_chat_template(row["messages"])[:limit]
            prompt = tokenizer.apply_chat_template(row["messages"][:-1], add_generation_prompt=True)
        logits = np.array(model(mx.array([tokens]))[0].astype(mx.float32), np.float64)
        places = range(len(prompt) if masked else 1, len(tokens))
        nll = sum(
            np.log(np.exp(logits[at - 1]).sum()) - logits[at - 1, tokens[at]] for at in places
        )
        scores.append(
            (nll, len(places), sum(logits[at - 1].argmax() == tokens[at] for at in places))
        )
    return np.array(scores)


def quantized_model(folder, bits=4):
    from mlx_lm import convert

    wide = make_model(f"{folder}-float", width=64)
    convert(str(wide), str(folder), quantize=True, q_bits=bits)
    return folder


def mixture_of_experts(folder):
    import mlx.core as mx
    from mlx.utils import tree_flatten
    from mlx_lm import convert
    from mlx_lm.models import mixtral

    source = make_model("experts", width=64)
    config = json.loads((source / "config.json").read_text())
    config |= {"model_type": "mixtral", "num_local_experts": 4, "num_key_value_heads": 2}
    (source / "config.json").write_text(json.dumps(config))
    weights = mixtral.Model(mixtral.ModelArgs.from_dict(config)).parameters()
    mx.save_safetensors(str(source / "model.safetensors"), dict(tree_flatten(weights)))
    convert(str(source), folder, quantize=True)


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def change_base(part, folder="model"):
    """In a way that leaves every array's sum as it was."""
    import mlx.core as mx

    if part == "weights":
        weights = mx.load(f"{folder}/model.safetensors")
        weights["lm_head.weight"] = weights["lm_head.weight"][::-1]
        mx.eval(weights)
        mx.save_safetensors(f"{folder}/model.safetensors", weights)
    elif part == "configuration":
        edit_json(f"{folder}/config.json", rope_theta=3.0)
    else:
        template = CHAT_TEMPLATE.replace("A: ", "Answer> ")
        Path(folder, "chat_template.jinja").write_text(template)
