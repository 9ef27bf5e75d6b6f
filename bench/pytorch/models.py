"""Twelve PyTorch models from transformers, with random weights, as their users call them.

``MODELS[name](full, device)`` gives ``(module, step)``. ``step(module)`` runs one call, with its backward
pass where the name ends in ``_train``, and returns a tensor to compare. ``full=False`` is small enough for a CPU.
"""

import torch

MODELS = {}


def _text(config_name, class_name, full_size, small_size, tokens, train, dtype=torch.bfloat16):
    def build(full, device):
        import transformers

        torch.manual_seed(0)
        config = getattr(transformers, config_name)(**(full_size if full else small_size))
        config.use_cache = False
        with torch.device(device):
            module = getattr(transformers, class_name)(config).to(dtype if full else torch.float32).eval()
            ids = torch.randint(0, config.vocab_size, tokens if full else (2, 16))

        def step(module):
            if not train:
                with torch.no_grad():
                    return module(input_ids=ids)[0]
            module.zero_grad()
            loss = module(input_ids=ids, labels=ids).loss
            loss.backward()
            return loss.detach()

        return module, step

    return build


def _image(family, batch, train, **small):
    def build(full, device):
        import transformers

        torch.manual_seed(0)
        dtype, side = (torch.bfloat16, 224) if full else (torch.float32, 64)
        config = getattr(transformers, f"{family}Config")(num_labels=1000, **({} if full else small))
        module = getattr(transformers, f"{family}ForImageClassification")(config).train(train)
        for layer in module.modules():
            if isinstance(layer, torch.nn.Conv2d):  # with the default, a deep network's signal vanishes
                torch.nn.init.kaiming_normal_(layer.weight)
        for name, layer in module.named_modules():
            if family == "ResNet" and name.endswith(".layer.2.normalization"):  # or the gradient is rounding noise
                torch.nn.init.constant_(layer.weight, 0.1)
        module = module.to(device, dtype, memory_format=torch.channels_last)
        images = torch.randn(batch if full else 2, 3, side, side, device=device, dtype=dtype)
        images = images.contiguous(memory_format=torch.channels_last)
        labels = torch.randint(0, 1000, images.shape[:1], device=device)

        def step(module):
            if not train:
                with torch.no_grad():
                    return module(pixel_values=images).logits
            module.zero_grad()
            loss = torch.nn.functional.cross_entropy(module(pixel_values=images).logits.float(), labels)
            loss.backward()
            return loss.detach()

        return module, step

    return build


_SMALL = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "vocab_size": 128,
}
_LLAMA = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 32000,
}
_GPT2 = {"n_embd": 32, "n_layer": 2, "n_head": 2, "vocab_size": 128, "bos_token_id": 0, "eos_token_id": 0}
_T5 = {
    "d_model": 32,
    "d_kv": 16,
    "d_ff": 64,
    "num_layers": 2,
    "num_heads": 2,
    "vocab_size": 128,
    "decoder_start_token_id": 0,
}

MODELS["bert_one_sentence"] = _text("BertConfig", "BertModel", {}, _SMALL, (1, 128), False)
MODELS["bert_batch"] = _text("BertConfig", "BertModel", {}, _SMALL, (32, 512), False)
MODELS["bert_train"] = _text("BertConfig", "BertForMaskedLM", {}, _SMALL, (16, 512), True)
MODELS["gpt2_train"] = _text("GPT2Config", "GPT2LMHeadModel", {}, _GPT2, (8, 1024), True)
MODELS["llama_prefill"] = _text("LlamaConfig", "LlamaForCausalLM", _LLAMA, _SMALL, (1, 4096), False)
MODELS["llama_train"] = _text("LlamaConfig", "LlamaForCausalLM", _LLAMA, _SMALL, (4, 2048), True)
MODELS["t5_train"] = _text(
    "T5Config", "T5ForConditionalGeneration", {"decoder_start_token_id": 0}, _T5, (16, 512), True
)
MODELS["vit_batch"] = _image("ViT", 64, False, image_size=64, hidden_size=48, intermediate_size=64, num_hidden_layers=2)
MODELS["swin_batch"] = _image("Swin", 64, False, image_size=64, depths=[2, 2], num_heads=[3, 6], window_size=4)
MODELS["convnext_train"] = _image("ConvNext", 64, True, depths=[1, 1, 1, 1])
MODELS["resnet50_train"] = _image("ResNet", 64, True, depths=[1, 1, 1, 1])
MODELS["mobilenet_batch"] = _image("MobileNetV2", 128, False)
