"""What the explorers and the trainer agree on."""

import argparse

import torch
from transformers import AutoModelForCausalLM


def parser(description):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--device", default=device, help="where the model runs")
    parser.add_argument("--experiment", default="sums-1", help="the name of the run")
    return parser


def load_model(args):
    # Without dropout, explorers and trainer give the same weights the same probabilities.
    return AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(args.device).eval()
