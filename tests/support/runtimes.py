"""The real llama.cpp and Ollama, on loopback. `install_tools.sh` puts them in the environment."""

import contextlib
import json
import os
import socket
import string
import subprocess
import sys
import time
from pathlib import Path

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.models import llama
from tokenizers import Tokenizer, decoders, models, normalizers

from tests.support.tiny import edit_json, make_model

TOOLS = Path(sys.prefix, "tools")
PATH = os.pathsep.join(
    [*(str(TOOLS / name / "bin") for name in ("llama-server", "ollama")), os.environ["PATH"]]
)
CHECKOUT = str(TOOLS / "llama.cpp")
_CHATML = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nHi<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def convertible_model(folder):
    """Write a tiny model that llama.cpp can convert, with a default system prompt."""
    special = ["<unk>", "<s>", "<|im_end|>", "<|im_start|>"]
    symbols = [
        *(f"<0x{byte:02X}>" for byte in range(256)),
        "\u2581",
        *string.printable[:94],
    ]
    tokenizer = Tokenizer(models.BPE({s: n for n, s in enumerate(symbols)}, [], byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "\u2581")
    steps = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(special)
    folder = make_model(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    names = {
        "eos_token": "<|im_end|>",
        "pad_token": "<unk>",
        "unk_token": "<unk>",
        "bos_token": "<s>",
    }
    options = {"add_prefix_space": False, "add_bos_token": False, "chat_template": _CHATML}
    edit_json(folder / "tokenizer_config.json", **names, **options)
    sizes = {"vocab_size": len(symbols) + 4, "max_position_embeddings": 2048, "rope_theta": 1e4}
    edit_json(
        folder / "config.json",
        architectures=["LlamaForCausalLM"],
        eos_token_id=len(symbols) + 2,
        **sizes,
    )
    model = llama.Model(llama.ModelArgs.from_dict(json.loads((folder / "config.json").read_text())))
    model.lm_head.weight *= 4
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(model.parameters())))
    return folder


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


def environment(port):
    offline = {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1", "HOME": str(Path.cwd())}
    inherited = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    return inherited | offline | {"PATH": PATH, "LLAMA_OFFLINE": "1"}


@contextlib.contextmanager
def serving(command, port):
    """Run a server for the length of the block, once it listens."""
    with (
        Path(f"server-{port}.log").open("w") as log,
        subprocess.Popen(command, env=environment(port), stdout=log, stderr=log) as server,
    ):
        try:
            while not _listens(port):
                assert server.poll() is None, Path(log.name).read_text()
                time.sleep(0.05)
            yield
        finally:
            server.terminate()


def _listens(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0
