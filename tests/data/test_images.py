"""SFT and DPO rows with images, against a real processor's own output."""

import base64
import copy
import io
import socket

import datasets
import numpy as np
import pytest
import torch
from PIL import Image

import rollq
from tests.data.templates import converter, learned, turn

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SPOT = {"type": "image"}
END = "<end_of_utterance>"


def picture(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (24, 40, 3), np.uint8))


def png(image):
    image.save(file := io.BytesIO(), "png")
    return file.getvalue()


def text(words):
    return {"type": "text", "text": words}


ONE, TWO = picture(1), picture(2)
ASK, ANSWER = turn("user", [SPOT, text("What is it?")]), turn("assistant", [text("Noise.")])


@pytest.fixture(scope="module")
def processor():
    from transformers import AutoProcessor

    # Small tiles keep the tensors small. An image is still split into several.
    return AutoProcessor.from_pretrained(
        MODEL, size={"longest_edge": 64}, max_image_size={"longest_edge": 32}
    )


def expected(processor, messages, images, **options):
    rendered = processor.apply_chat_template(messages, **options)
    return dict(processor(text=[rendered], images=[images], return_tensors="pt"))


def assert_equal(experience, wanted):
    assert experience.tokens.tolist() == wanted["input_ids"][0].tolist()
    assert experience.multi_modal_inputs.keys() == wanted.keys() - {"input_ids", "attention_mask"}
    assert all(torch.equal(value, wanted[name]) for name, value in experience.multi_modal_inputs.items())


def asking(part, **more):
    return {"messages": [turn("user", [part, text("What is it?")]), turn("assistant", "Noise.")], **more}


def test_every_way_to_give_an_image_gives_the_processors_output(loads, processor):
    path = loads.file("pictures/one.png", png(ONE))
    encoded = base64.b64encode(png(ONE)).decode()
    tagged = {"prompt": "<image>What is it?", "response": "Noise."}
    in_file = [
        tagged | {"images": ["pictures/one.png"]},
        tagged | {"prompt": "What is it?", "Image": str(path)},
        asking(SPOT, images=[path.as_uri()]),
        asking({"type": "image", "path": "pictures/one.png"}),
        asking({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded}"}}),
        asking({"type": "image", "source": {"type": "base64", "data": encoded}}),
    ]
    data_set = datasets.Dataset.from_list([asking(SPOT, images=[ONE])], on_mixed_types="use_json")
    data_set.to_parquet(loads.folder / "a.parquet")
    sources = [
        loads.file("a.jsonl", in_file),
        loads.file("a.csv", "prompt,response,images\n<image>What is it?,Noise.,['pictures/one.png']\n"),
        [tagged | {"images": [png(ONE)]}, asking({"type": "image", "image": ONE})],
        data_set,
        loads.folder / "a.parquet",
    ]
    for number, source in enumerate(sources):
        loads.load(source, "sft", tokenizer=processor, name=str(number))
    stored, wanted = loads.items(), expected(processor, [ASK, ANSWER], [ONE])
    assert len(stored) == 11
    for one in stored:
        assert_equal(one, wanted)
        assert learned(one, processor.tokenizer) == [f" Noise.{END}"]
        assert one.messages == [ASK, turn("assistant", "Noise.")]


def test_a_models_name_is_enough_for_an_image_of_full_size(loads):
    from transformers import AutoProcessor

    rows = [{"prompt": "Hi", "response": "Hello"}, asking(SPOT, images=[ONE])]
    loads.load(rows, "sft", tokenizer=MODEL)
    plain, seen = loads.items()
    assert plain.multi_modal_inputs is None
    assert_equal(seen, expected(AutoProcessor.from_pretrained(MODEL), [ASK, ANSWER], [ONE]))


def test_images_between_answers_are_not_learned(processor):
    again = turn("user", [SPOT])
    messages = [ASK, ANSWER, ASK, ANSWER, again, turn("assistant", [text("More.")])]
    row = {"messages": messages, "images": [ONE, TWO, ONE], "message_loss_mask": [0, 0, 0, 1, 0, 1]}
    experience = converter(None, tokenizer=processor)(row)
    assert_equal(experience, expected(processor, messages, [ONE, TWO, ONE]))
    assert learned(experience, processor.tokenizer) == [f" Noise.{END}", f" More.{END}"]
    asked = expected(processor, messages[:3], [ONE, TWO], add_generation_prompt=True)
    assert experience.prompt_length == asked["input_ids"].shape[1]


def test_a_preference_has_its_images_in_the_prompt(processor):
    typed = copy.copy(processor)
    typed.return_mm_token_type_ids = True
    row = {"prompt": "<image>What is it?", "chosen": "Noise.", "rejected": "A cat.", "image": ONE}
    pair = converter(None, "dpo", tokenizer=typed)(row)
    wanted = expected(typed, [ASK], [ONE], add_generation_prompt=True)
    assert "mm_token_type_ids" in wanted
    assert_equal(pair, wanted)
    for side, answer in ((pair.chosen, "Noise."), (pair.rejected, "A cat.")):
        whole = expected(typed, [ASK, turn("assistant", [text(answer)])], [ONE])
        assert pair.tokens.tolist() + side.tolist() == whole["input_ids"][0].tolist()


def test_a_second_load_compares_the_images(loads, processor):
    rows = [asking(SPOT, images=[image]) for image in (ONE, TWO)]
    results = [loads.load(source, "sft", tokenizer=processor) for source in (rows, rows)]
    assert [result.stored for result in results] == [2, 0]
    assert "its images are others" in loads.refusal([rows[0], rows[0]], "sft", tokenizer=processor)


def test_a_preview_counts_an_images_tokens(processor):
    [shown] = rollq.load("x", [asking(SPOT, image=ONE)], kind="sft", tokenizer=processor, preview=1).previews
    assert shown.endswith(f"<image>*64<fake_token_around_image>What is it?{END}\nAssistant:⟦ Noise.{END}⟧\n")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (asking(SPOT), "the row lists 0 images, and its <image> tags and image parts ask for 1"),
        ({"prompt": "<image>", "response": "a"}, "the text has 1 of the token <image>, for 0 images"),
        (
            {"prompt": "q", "response": "<image>", "image": ONE},
            "the assistant's, which cannot write an image",
        ),
        (asking({"type": "image", "image": ONE}, images=[ONE]), "the row lists 1 images"),
        (asking(SPOT, images=["absent.png"]), "there is no image at .*absent.png"),
        (asking(SPOT, images=[b"GIF"]), "its format is unknown"),
        (asking(SPOT, images=[png(ONE)[:200]]), "cannot read the image"),
        (asking(SPOT, images=[7]), "an image is a path, bytes or a PIL image"),
        ({"prompt": "q", "chosen": "<image>", "rejected": "a", "image": ONE}, "only their shared prompt"),
    ],
)
def test_what_does_not_fit_is_refused(processor, row, cause):
    with pytest.raises(rollq.InvalidInput, match=cause):
        converter(None, "dpo" if "chosen" in row else "sft", tokenizer=processor)(row)


def test_images_need_a_processor():
    with pytest.raises(rollq.InvalidInput, match="the row has images, and tokenizer= is not a vision model"):
        converter("qwen2_5")(asking(SPOT, image=ONE))


def test_no_url_is_fetched_even_by_a_data_set(loads, processor):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.png"
        rows = [{"prompt": "q", "response": "a", "images": [url]}]
        data_set = datasets.Dataset.from_list(rows).cast_column("images", datasets.List(datasets.Image()))
        for source in (
            rows,
            [asking({"type": "image", "url": url})],
            data_set,
            data_set.to_iterable_dataset(),
        ):
            assert "is a URL, and none is fetched" in loads.refusal(source, "sft", tokenizer=processor)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
