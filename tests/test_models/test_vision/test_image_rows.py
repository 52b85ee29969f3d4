"""From rows with images to tokens, and what is refused before a model loads."""

import base64
import io
import json
import pickle
from itertools import islice

import numpy as np
import pytest
from PIL import Image as Pillow
from transformers import AutoProcessor

from tests import tiny
from tests.test_models.test_vision.models import picture, png, prompt_inputs
from thinkrl.data.config import DataConfig
from thinkrl.data.examples import RENDERERS
from thinkrl.data.images import Image
from thinkrl.data.prompts import PromptRenderer
from thinkrl.data.records import Row
from thinkrl.data.rendering import DroppedRowError
from thinkrl.data.splits import open_splits
from thinkrl.data.tasks.shapes import shapes
from thinkrl.utils.errors import InputError

PLACE = {"type": "image"}


def prompts(source, context=None, **data):
    config = DataConfig(**data)
    return PromptRenderer(source.tokenizer, config, context, 1, processor=source.processor)


def examples(source, kind, max_length=256, **data):
    config = DataConfig(**data)
    return RENDERERS[kind](source.tokenizer, config, max_length, processor=source.processor)


def text(words):
    return {"type": "text", "text": words}


def user(*parts):
    return {"role": "user", "content": list(parts)}


def assistant(words):
    return {"role": "assistant", "content": [text(words)]}


def pixels(images):
    return [image.open().tobytes() for image in images]


@pytest.mark.parametrize("kind", ["idefics3", "gemma3"])
def test_every_convention_gives_the_processors_own_tokens(source, saved, tmp_path, kind):
    (tmp_path / "a.png").write_bytes(png(0))
    wide, url = picture(1, (40, 16)), f"data:image/png;base64,{base64.b64encode(png(0)).decode()}"
    inline = [{"type": "image_url", "image_url": {"url": url}}, {"type": "image", "image": wide}]
    table = [{"type": "image", "text": None, "image": None}] * 2
    rows = [
        {"prompt": "so?", "images": ["a.png", wide]},
        {"prompt": "<image><image>so?", "images": [{"bytes": png(0), "path": "x.png"}, wide]},
        {"prompt": [user(*table, text("so?"))], "images": [{"bytes": None, "path": "a.png"}, wide]},
        {"prompt": [{"role": "user", "content": "so?"}], "image": None, "images": [url, wide]},
        {"messages": [user(*inline, text("so?")), assistant("1")]},
        {"prompt": [user({"type": "image", "path": "a.png"}, PLACE, text("so?"))], "image": wide},
    ]
    processor, render = AutoProcessor.from_pretrained(saved(kind)), prompts(source(kind))
    expected = prompt_inputs(processor, "so?", [picture(0), wide])["input_ids"][0].tolist()
    hinted = prompt_inputs(processor, "so?\n\n7", [picture(0), wide])["input_ids"][0].tolist()
    for columns in rows:
        # Tasks travel between processes.
        task = pickle.loads(pickle.dumps(render(Row(columns, "here", tmp_path))))
        assert list(task.prompt_ids) == expected
        assert pixels(task.images) == [picture(0).tobytes(), wide.tobytes()]
        assert len(json.dumps([task.messages, task.row.columns["prompt"]])) < 400
        assert len(json.dumps(task.row.columns, default=str)) < 700
        again = render.with_addition(task, "7")
        assert (list(again.prompt_ids), again.images) == (hinted, task.images)


def test_a_photo_is_turned_upright_and_transparency_is_white():
    file, exif = io.BytesIO(), Pillow.Exif()
    exif[0x0112] = 6
    Pillow.new("RGBA", (3, 2), (0, 0, 0, 0)).save(file, "PNG", exif=exif)
    image = Image.read(file.getvalue())
    assert (image.size, image.open().getpixel((0, 0))) == ((2, 3), (255, 255, 255))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"image": "gone.png"}, "no image file .*gone.png"),
        ({"image": png(0)[:-200]}, "cannot be read"),
        ({"image": b"plain text"}, "it is not PNG, JPEG"),
        ({"image": "https://example.invalid/a.png"}, "is a URL, and none is fetched"),
        ({"image": "data:image/png;base64,abcde"}, "not base64"),
        ({"image": "x" * 5000}, "base64 after"),
        ({"image": 7}, "must be a path or bytes"),
        ({"prompt": "<image> and <image>", "image": png(0)}, "places for 2 images.* has 1"),
        ({"prompt": [user(PLACE, text("so?"))]}, "places for 1 images.* has 0"),
        ({"prompt": "<image> so?"}, "has 0 images, but its text has the model's image token"),
        ({"prompt": [user({"type": "video", "path": "a.mp4"})]}, "only images are read"),
    ],
    ids=range(11),
)
def test_a_bad_row_is_named(source, columns, message):
    with pytest.raises(InputError, match=f"^line 3: .*{message}"):
        prompts(source("llava"))(Row({"prompt": "so?", **columns}, "line 3"))


def test_a_text_model_refuses_images_unless_their_column_is_left_out():
    tokenizer, row = tiny.make_tokenizer(), Row({"prompt": "so?", "image": "a.png"}, "here")
    for refused in (row, Row({"prompt": [user(PLACE)]}, "here")):
        with pytest.raises(InputError, match="only text is taken"):
            PromptRenderer(tokenizer, DataConfig(), None, 1)(refused)
    render = PromptRenderer(tokenizer, DataConfig(columns={"image": None}), None, 1)
    assert render(row).prompt_ids == render(Row({"prompt": "so?"}, "here")).prompt_ids


def test_a_prompt_limit_inside_an_image_reports_the_row(source):
    row = Row({"prompt": "so?", "image": png(0), "completion": "1"}, "line 3")
    with pytest.raises(InputError, match="line 3: the prompt is too long"):
        prompts(source("llava"), context=10, overlong="truncate")(row)
    with pytest.raises(DroppedRowError, match="line 3: no token of its completion"):
        examples(source("llava"), "demonstrations", 10, overlong="truncate")(row)


def test_no_length_limit_cuts_through_an_image(source):
    opened = source("llava")
    chat = [user(PLACE), assistant("12"), user(text("and"), PLACE), assistant("34")]
    row, seen = Row({"messages": chat, "images": [png(0), png(1)]}, "here"), set()
    for limit in range(24, 58):
        (trace,) = examples(opened, "demonstrations", limit, overlong="truncate")(row).traces
        assert len(trace.token_ids) <= limit
        assert trace.token_ids.count(opened.processor.image_token_id) == 16 * len(trace.images)
        seen.add((opened.tokenizer.decode(trace.completion_ids), len(trace.images)))
    assert seen == {
        *((answer, 1) for answer in ("1", "12", "12<end>")),
        *((f"12<end>{answer}", 2) for answer in ("3", "34", "34<end>")),
    }


def test_both_answers_of_a_pair_get_the_image(source):
    opened, question = source("llava"), user({"type": "image", "image": png(0)}, text("so?"))
    start = prompts(opened)(Row({"prompt": [question]}, "here"))
    for columns in (
        {"prompt": "so?", "image": png(0), "chosen": "1", "rejected": "2"},
        {"chosen": [question, assistant("1")], "rejected": [question, assistant("2")]},
    ):
        traces = examples(opened, "pairs")(Row(columns, "here")).traces
        assert [opened.tokenizer.decode(t.completion_ids) for t in traces] == ["1<end>", "2<end>"]
        assert {(t.token_ids[:-2], t.images) for t in traces} == {(start.prompt_ids, start.images)}


def test_rows_that_differ_only_by_image_are_different_problems(source, tmp_path):
    for number in range(20):
        (tmp_path / f"{number}.png").write_bytes(png(number // 2))
    rows = [{"prompt": "so?", "photo": f"{number}.png"} for number in range(20)]
    data = {"train": tiny.write_jsonl(tmp_path / "a.jsonl", rows), "columns": {"image": "photo"}}
    render = prompts(source("llava"), **data)
    splits = open_splits(render.config, render, seed=0)
    held_out, trained = (
        {t.images for t in tasks} for tasks in (splits.eval, splits.train.take(18))
    )
    assert (len(splits.eval), len(held_out), len(trained), held_out & trained) == (2, 1, 9, set())


def test_the_shapes_task_counts_what_is_drawn():
    train, held_out = (list(islice(shapes(split), 60)) for split in ("train", "eval"))
    assert not {row["image"] for row in train} & {row["image"] for row in held_out}
    assert {row["answer"] for row in held_out} == set("0123")
    channels = {"red": (1, 0, 0), "green": (0, 1, 0), "blue": (0, 0, 1), "yellow": (1, 1, 0)}
    for row in held_out:
        bright = np.array(Pillow.open(io.BytesIO(row["image"]))) > 127
        mask = (bright == channels[row["prompt"].split()[2]]).all(-1)
        assert mask.reshape(3, 64, 3, 64).any(axis=(1, 3)).sum() == int(row["answer"])


def test_sixteen_bit_grey_keeps_its_shades():
    file = io.BytesIO()
    Pillow.fromarray(np.array([[0, 0x4000, 0x8000, 0xFFFF]], dtype=np.uint16)).save(file, "PNG")
    shades = np.asarray(Image.read(file.getvalue()).open())[0]
    assert shades.tolist() == [[shade] * 3 for shade in (0, 64, 128, 255)]
