"""What the explorers and the trainer agree on."""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

TASKS = "sums"
ROLLOUTS = "rollouts"


def parser(description):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--device", default=device, help="where the model runs")
    parser.add_argument("--folder", type=Path, default="grpo-run", help="shared by all processes")
    return parser


def load_model(args):
    # Without dropout, explorers and trainer give the same weights the same probabilities.
    return AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(args.device).eval()


def response_logprobs(model, padded):
    """The model's log-probability of each response token of a collated batch."""
    responses = padded.tokens[:, padded.prompt_length :]
    logits = model(**padded.model_inputs(), logits_to_keep=responses.shape[1] + 1).logits[:, :-1]
    return logits.log_softmax(-1).gather(-1, responses[..., None])[..., 0]
