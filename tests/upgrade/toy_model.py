"""A language model that loads at once, for the programs that want one from Hugging Face."""

import math

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

_WORDS = ["<pad>", "<eos>", *map(str, range(40))]
# Of any token, until the model is trained.
LOGPROB = -math.log(len(_WORDS))


def save(folder):
    vocabulary = {word: index for index, word in enumerate(_WORDS)}
    words = Tokenizer(models.WordLevel(vocabulary, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")
    tokenizer.chat_template = "{{ messages[0].content }}"
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(vocabulary), bos_token_id=None, eos_token_id=1, **sizes)
    model = LlamaForCausalLM(config)
    model.lm_head.weight.data.zero_()
    for part in tokenizer, model:
        part.save_pretrained(folder)
    return str(folder)
