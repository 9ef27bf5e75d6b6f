"""Generates text with transformers' GPT-2, under torch.compile(backend="hlo") and eagerly, and compares the two.

pip install ".[torch]" transformers
python examples/gpt2_torch.py "Alan Turing theorized that computers would one day become"
"""

import argparse
import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, StaticCache

PROMPT = "Alan Turing theorized that computers would one day become"


@torch.no_grad()
def generate(model, prompt, count):
    """`count` greedy tokens after those of the prompt. A cache of fixed size gives every step the same shapes."""
    config = model.config
    cache = StaticCache(config, max_cache_len=prompt.shape[1] + count)
    cache.early_initialization(1, config.n_head, config.n_embd // config.n_head, model.dtype, prompt.device)
    tokens, generated = prompt, []
    for _ in range(count):
        tokens = model(tokens, cache, logits_to_keep=1).logits.argmax(-1)
        generated.append(tokens)
    return torch.cat(generated, 1)[0].tolist()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default=PROMPT)
    parser.add_argument("--model", default="openai-community/gpt2", help="a name on Hugging Face, or a folder")
    parser.add_argument("--tokens", type=int, default=40, help="how many to generate")
    arguments = parser.parse_args(argv)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        tokenizer = AutoTokenizer.from_pretrained(arguments.model)
        model = AutoModelForCausalLM.from_pretrained(arguments.model).to(device)
    except (OSError, ValueError) as error:
        parser.error(f"cannot load {arguments.model}: {error}")
    prompt = tokenizer(arguments.prompt, return_tensors="pt").input_ids.to(device)
    if not (prompt.numel() and 0 < arguments.tokens <= model.config.n_positions - prompt.numel()):
        parser.error(f"give a prompt and at least one new token, {model.config.n_positions} tokens at most in all")

    models = {"hlo": torch.compile(model, backend="hlo"), "eager": model}
    results, seconds = {}, dict.fromkeys(models, float("inf"))
    for _ in range(3):  # the first round compiles
        for name, each in models.items():
            began = time.perf_counter()
            results[name] = generate(each, prompt, arguments.tokens)
            seconds[name] = min(seconds[name], time.perf_counter() - began)
    print(tokenizer.decode(prompt[0].tolist() + results["hlo"]), end="\n\n")
    for name in models:
        print(f"{name}: {arguments.tokens / seconds[name]:.1f} tokens a second")
    same = results["hlo"] == results["eager"]
    print("The tokens are the same." if same else f"Eager PyTorch differs: {tokenizer.decode(results['eager'])}")
    return 0 if same else 1


if __name__ == "__main__":
    sys.exit(main())
