"""Answers prompts with the trainer's latest weights. Run as many as you like, and kill them at any time."""

import re

import common
import torch
from transformers import AutoTokenizer, GenerationConfig

import rollq


def reward(text, answer):
    """1 if the last number in the text is the answer."""
    return float(re.findall(r"\d+", text)[-1:] == [answer])


def roll_out(model, tokenizer, job):
    """Give each episode of a group its one turn, and return their rewards."""
    question = {"role": "user", "content": job.task.raw_task["question"]}
    prompt = tokenizer.apply_chat_template(
        [question], add_generation_prompt=True, return_dict=True, return_tensors="pt"
    ).to(model.device)
    prompt_ids = prompt["input_ids"][0].tolist()
    output = model.generate(**prompt, num_return_sequences=len(job.episodes))
    logprobs = model.compute_transition_scores(output.sequences, output.scores, normalize_logits=True)

    rewards = []
    for index, episode in enumerate(job.episodes):
        response = output.sequences[index, len(prompt_ids) :].tolist()
        finished = tokenizer.eos_token_id in response
        length = response.index(tokenizer.eos_token_id) + 1 if finished else len(response)
        text = tokenizer.decode(response[:length], skip_special_tokens=True)
        episode.add_turn(
            prompt_ids,
            response[:length],
            logprobs[index, :length].tolist(),
            messages=[question, {"role": "assistant", "content": text}],
            truncated=not finished,
        )
        rewards.append(reward(text, job.task.raw_task["answer"]))
    return rewards


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--max-new-tokens", type=int, default=24, help="the longest answer")
    args = parser.parse_args()

    torch.seed()
    model, tokenizer = common.load_model(args), AutoTokenizer.from_pretrained(args.model)
    # Plain sampling, whatever the model ships with: the trainer's ratios assume the model's own distribution.
    model.generation_config = GenerationConfig(
        do_sample=True,
        top_k=0,
        max_new_tokens=args.max_new_tokens,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.eos_token_id,
        output_scores=True,
        return_dict_in_generate=True,
    )

    loaded = None
    with rollq.Experiment(args.experiment, timeout=None) as experiment:
        # This waits until the trainer will have a use for another group.
        for job in experiment.jobs():
            with job:
                if job.version != loaded:
                    model.load_state_dict(torch.load(job.version.weights, map_location="cpu", mmap=True))
                    loaded = job.version
                job.finish(rewards := roll_out(model, tokenizer, job))
            right = f"{sum(rewards):.0f} of {len(rewards)} right"
            print(f"version {job.version.step}: {job.task.raw_task['question']} {right}", flush=True)


if __name__ == "__main__":
    main()
