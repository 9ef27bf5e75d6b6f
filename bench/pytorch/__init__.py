"""The set `@torch`: models from transformers under `torch.compile`, beside eager PyTorch and Inductor."""

NAMES = (
    *("bert_one_sentence", "bert_batch", "bert_train", "gpt2_train", "llama_prefill", "llama_train", "t5_train"),
    *("vit_batch", "swin_batch", "convnext_train", "resnet50_train", "mobilenet_batch"),
)
