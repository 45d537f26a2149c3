"""A language model that loads at once, for the programs that want one from Hugging Face."""

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast


def save(folder):
    vocabulary = {word: index for index, word in enumerate(["<pad>", "<eos>", *map(str, range(40))])}
    words = Tokenizer(models.WordLevel(vocabulary, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")
    tokenizer.chat_template = "{{ messages[0].content }}"
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(vocabulary), bos_token_id=None, eos_token_id=1, **sizes)
    for part in tokenizer, LlamaForCausalLM(config):
        part.save_pretrained(folder)
    return str(folder)
