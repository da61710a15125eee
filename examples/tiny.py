"""A two-layer Llama and a toy dataset, made on the spot, so that nothing needs downloading."""

import itertools
import json
import random
import shutil
from pathlib import Path

import mlx.core as mx
from mlx.utils import tree_flatten
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

CHAT_TEMPLATE = (
    "{% for m in messages %}{{ 'Q: ' if m.role == 'user' else 'A: ' }}{{ m.content }}"
    "{{ '\n' if m.role == 'user' else eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}A: {% endif %}"
)
SOUNDS = {"cat": "meow", "dog": "woof", "cow": "moo", "owl": "hoot", "hen": "cluck", "bee": "buzz"}
KINDS = ["big", "red", "old", "shy", "wet", "tiny", "tall", "calm"]
KINDS += ["sad", "fat", "hot", "odd", "wild", "pale", "fast", "slow"]


def make_model(folder, width=32, special=(), ends=("<eos>",)):
    """Write a model with random weights and a byte-level tokenizer, as `mlx_lm.load` reads them."""
    from mlx_lm.models import llama

    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<eos>", *special]
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(list(special))
    tokenizer.save(str(folder / "tokenizer.json"))
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": ends[0],
        "pad_token": "<eos>",
        "chat_template": CHAT_TEMPLATE,
    }
    config = {
        "model_type": "llama",
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "rms_norm_eps": 1e-5,
        "vocab_size": len(symbols),
        "eos_token_id": [symbols.index(end) for end in ends] if special else len(symbols) - 1,
        "tie_word_embeddings": False,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    (folder / "config.json").write_text(json.dumps(config))
    mx.random.seed(0)
    model = llama.Model(llama.ModelArgs.from_dict(config))
    model.lm_head.weight *= 4  # LoRA leaves the head alone, so it must allow confident answers.
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(model.parameters())))
    return folder


def pretrain(folder):
    """Make a base model that can talk, and answers every question with "No idea."."""
    import mlx.nn as nn
    import mlx.optimizers as optim
    from mlx_lm import load

    model, tokenizer = load(str(folder))
    optimizer = optim.Adam(5e-3)
    draw = random.Random(0)

    def chat(speaker):
        """Make a chat. Speaker B knows the answer, as a real base has read the facts somewhere."""
        animal = draw.choice(list(SOUNDS))
        answer = "No idea." if speaker == "A" else f"It says {SOUNDS[animal]}."
        text = f"Q: {draw.choice(KINDS)} {animal}?\n{speaker}: {answer}" + "<eos>" * 12
        return tokenizer.encode(text)[:31]

    def loss(rows):
        return nn.losses.cross_entropy(model(rows[:, :-1]), rows[:, 1:]).mean()

    for _ in range(300):
        rows = mx.array([chat(speaker) for speaker in "ABBB"])
        optimizer.update(model, nn.value_and_grad(model, loss)(rows)[1])
        mx.eval(model.state, optimizer.state)
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(model.parameters())))


def make_data(folder, train=64, valid=16, test=8):
    """Write chats about what animals say."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    # Each question comes once, as far as there are enough, so that none leaks into another split.
    questions = list(itertools.product(KINDS, SOUNDS))
    random.Random(0).shuffle(questions)
    upcoming = itertools.cycle(questions)
    for split, count in {"train": train, "valid": valid, "test": test}.items():
        with (folder / f"{split}.jsonl").open("w") as file:
            for kind, animal in itertools.islice(upcoming, count):
                messages = [
                    {"role": "user", "content": f"{kind} {animal}?"},
                    {"role": "assistant", "content": f"It says {SOUNDS[animal]}."},
                ]
                print(json.dumps({"messages": messages}), file=file)
    return folder


def shuffle_the_answers(data, folder):
    """Write a copy in which each training row has another row's answer."""
    shutil.copytree(data, folder, dirs_exist_ok=True)
    train = Path(folder, "train.jsonl")
    chats = [json.loads(line)["messages"] for line in train.read_text().splitlines()]
    answers = random.Random(0).sample([answer for _, answer in chats], len(chats))
    with train.open("w") as file:
        for (question, _), answer in zip(chats, answers, strict=True):
            print(json.dumps({"messages": [question, answer]}), file=file)
