"""Answers prompts with the trainer's latest weights. Run as many as you like, and kill them at any time."""

import re
import time

import common
import torch
from transformers import AutoTokenizer, GenerationConfig

from rollq import EID, Consumer, Experience, Pipeline


def reward(text, answer):
    """1 if the last number in the text is the answer."""
    return float(re.findall(r"\d+", text)[-1:] == [answer])


class Weights:
    """Keeps a model up to date with the file that the trainer writes."""

    def __init__(self, model, path):
        self._model, self._path = model, path
        self._loaded = self._version = None

    def refresh(self):
        """Load the file if it is new, and return the model's version."""
        if (written := self._path.stat().st_mtime_ns) != self._loaded:
            latest = torch.load(self._path, map_location="cpu", mmap=True)
            self._model.load_state_dict(latest["model"])
            self._loaded, self._version = written, latest["version"]
        return self._version


def roll_out(model, tokenizer, task):
    """One group: several answers to one prompt."""
    question = task.raw_task["question"]
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}],
        add_generation_prompt=True,
        return_dict=True,
        return_tensors="pt",
    ).to(model.device)
    start = prompt["input_ids"].shape[1]
    output = model.generate(**prompt)
    logprobs = model.compute_transition_scores(output.sequences, output.scores, normalize_logits=True)

    group = []
    for run, tokens in enumerate(output.sequences):
        response = tokens[start:].tolist()
        finished = tokenizer.eos_token_id in response
        length = response.index(tokenizer.eos_token_id) + 1 if finished else len(response)
        text = tokenizer.decode(response[:length], skip_special_tokens=True)
        group.append(
            Experience(
                eid=EID(batch=task.key, task=task.position, run=run),
                tokens=tokens[: start + length],
                prompt_length=start,
                logprobs=logprobs[run, :length],
                reward=reward(text, task.raw_task["answer"]),
                truncate_status=None if finished else "response_truncated",
                prompt_text=question,
                response_text=text,
            )
        )
    return group


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--runs", type=int, default=8, help="answers to each prompt")
    parser.add_argument("--max-new-tokens", type=int, default=24, help="the longest answer")
    args = parser.parse_args()

    torch.seed()
    model, tokenizer = common.load_model(args), AutoTokenizer.from_pretrained(args.model)
    # Plain sampling, whatever the model ships with: the trainer's ratios assume the model's own distribution.
    model.generation_config = GenerationConfig(
        do_sample=True,
        top_k=0,
        num_return_sequences=args.runs,
        max_new_tokens=args.max_new_tokens,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.eos_token_id,
        output_scores=True,
        return_dict_in_generate=True,
    )
    path = args.folder / "weights.pt"
    print(f"waiting for the trainer to write {path}", flush=True)
    while not path.exists():
        time.sleep(1)
    weights = Weights(model, path)

    # Without a name, the consumer holds a lease: if this process dies, another explorer gets its prompt.
    with (
        Consumer(common.TASKS, batch_size=1) as tasks,
        Pipeline(common.ROLLOUTS, advantage_fn="grpo", acquire=False, timeout=None) as pipeline,
    ):
        for (task,) in tasks:
            # This waits until the trainer will have a use for the group, and loads new weights meanwhile.
            with pipeline.reserve(weights.refresh) as slot:
                group = roll_out(model, tokenizer, task)
                # If the prompt's last explorer died after writing, the same key makes this write a no-op.
                pipeline.process(group, slot=slot, write_id=task.key)
            right = f"{sum(rollout.reward for rollout in group):.0f} of {len(group)} right"
            print(f"version {slot.model_version}: {group[0].prompt_text} {right}", flush=True)


if __name__ == "__main__":
    main()
