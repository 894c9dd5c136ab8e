"""Tiny transformers models with random weights, saved with their processors as a download would be."""

import torch
import transformers

TEXTS = ["the cat sat on the mat", "a dog ran", "it was a very long day and then the dog sat under a table"]
FRESH = ["good", "the dog ran and ran and then it sat on a very bad mat under the table", "a cat was good"]
_SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}


def _save(folder, model, processor):
    model.eval().save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def tokenizer():
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(" ".join(TEXTS + FRESH).split()))]
    return transformers.BertTokenizer({token: i for i, token in enumerate(tokens)}, model_max_length=64)


def bert(folder, kind="BertForSequenceClassification", seed=0, **settings):
    torch.manual_seed(seed)
    config = transformers.BertConfig(vocab_size=32, initializer_range=0.3, **_SIZES | settings)
    return _save(folder, getattr(transformers, kind)(config), tokenizer())


def vit(folder):
    torch.manual_seed(0)
    config = transformers.ViTConfig(image_size=32, patch_size=8, num_labels=5, **_SIZES)
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    return _save(folder, transformers.ViTForImageClassification(config), processor)


def gpt2(folder):
    torch.manual_seed(0)
    tokens = {"bos_token_id": 2, "eos_token_id": 3, "pad_token_id": 0}
    tokens |= {"tie_word_embeddings": False, "initializer_range": 0.3}  # Or it would only repeat itself.
    config = transformers.GPT2Config(vocab_size=24, n_embd=32, n_layer=1, n_head=2, n_positions=128, **tokens)
    return _save(folder, transformers.GPT2LMHeadModel(config), tokenizer())


def t5(folder):
    torch.manual_seed(0)
    tokens = {"decoder_start_token_id": 0, "eos_token_id": 3, "pad_token_id": 0}
    config = transformers.T5Config(vocab_size=24, d_model=32, d_kv=16, d_ff=64, num_layers=1, **tokens)
    model = transformers.T5ForConditionalGeneration(config)
    model.generation_config.update(min_new_tokens=4, max_new_tokens=4, no_repeat_ngram_size=1)
    return _save(folder, model, tokenizer())
