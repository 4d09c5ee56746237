"""Whole runs on rows with images."""

import base64
import shutil
import socket

import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from peft import PeftModel
from torch.distributed.checkpoint import FileSystemReader

from data_prep import shapes
from data_prep.rows.reader import read_records
from tests.obvious import flat
from tests.runs import chat_row, write_rows
from tests.tiny import VOCABULARY
from tests.tiny_vision import picture, plain_inputs, plain_vision_model
from tests.trainer.planning import planner_of, refused_by
from trainer import export
from trainer.setup.adapters import meta_model_of
from trainer.store import checkpoints
from workers.model.images import decode
from workers.model.parts import tower_of
from workers.model.vision import Vision

FROZEN = "M.freeze_vision_tower=true"


def pictured(index, text="<image>Question", **fields):
    return chat_row(
        index, f"{text} {index}", **({"images": [{"bytes": picture(seed=index), "path": None}]} | fields)
    )


def parquet(path, rows):
    pq.write_table(pa.Table.from_pylist(list(rows)), path)
    return f"data.train_files={path}"


def inline(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


@pytest.fixture
def seeing(vision_folder, tmp_path):
    rows = parquet(tmp_path / "seen.parquet", [*map(pictured, range(7)), pictured(7, "Text", images=[])])
    return lambda family="idefics3": [f"M.path={vision_folder(family)}", rows]


@pytest.fixture
def encodings(monkeypatch):
    """The images that a tower has really been run on."""
    images, encode = [], Vision.encode

    def counting(self, image, device):
        result = encode(self, image, device)
        images.extend([image.data] * (result is not image.encoded))
        return result

    monkeypatch.setattr(Vision, "encode", counting)
    return images


def tower(model):
    return flat(weight for part in tower_of(model) for weight in part.parameters())


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl", "qwen3_5"])
def test_a_run_trains_the_tower_resumes_and_exports(train, seeing, vision_folder, tmp_path, family):
    options = [*seeing(family), "trainer.save_freq=1", "A.use_kl_loss=true", "A.ppo_mini_batch_size=2"]
    run = train(*options)
    assert max(run.series("training/rollout_logprobs_diff_mean")) < 1e-4
    trained, start = plain_vision_model(run.folder / "final_model"), plain_vision_model(vision_folder(family))
    assert not torch.equal(tower(trained), tower(start))

    again = shutil.copytree(run.folder, tmp_path / "again")
    (again / checkpoints.LATEST).write_text("1")
    assert train(*options, folder=again).results == run.results
    assert "cannot change" in train.refused(*options, FROZEN, "trainer.total_training_steps=3", folder=again)
    assert export.main([str(run.folder / "global_step_2"), str(tmp_path / "out")]) == 0
    assert torch.equal(flat(plain_vision_model(tmp_path / "out").parameters()), flat(trained.parameters()))
    folders = (vision_folder(family), tmp_path / "out", run.folder / "final_model")
    first, *others = (dict(plain_inputs(str(folder), "<image>?", [picture()])) for folder in folders)
    torch.testing.assert_close(others, [first, first])


@pytest.mark.parametrize("is_frozen", [False, True])
def test_gradients_are_held_whole_only_where_the_estimate_covers_the_tower(train, seeing, is_frozen):
    keys = ["trainer.n_gpus_per_node=2", "trainer.gpu_memory_gib=80", f"M.freeze_vision_tower={is_frozen}"]
    assert planner_of(train, *seeing(), *keys).workers.actor.sharding.defers_reduce == is_frozen


def test_a_frozen_tower_encodes_each_image_once_a_step(train, seeing, vision_folder, encodings):
    options = [*seeing(), "A.use_kl_loss=true", "A.ppo_epochs=2", "A.ppo_micro_batch_size_per_gpu=1"]
    options += ["A.ppo_mini_batch_size=2", "algorithm.adv_estimator=gae", "trainer.save_freq=2"]
    run = train(*options, FROZEN)
    assert sorted(encodings) == sorted(picture(seed=index) for index in range(7))
    assert max(run.series("training/rollout_logprobs_diff_mean")) < 1e-4
    trained, start = (
        plain_vision_model(run.folder / "final_model"),
        plain_vision_model(vision_folder("idefics3")),
    )
    assert torch.equal(tower(trained), tower(start))
    assert not torch.equal(trained.lm_head.weight, start.lm_head.weight)
    assert "cannot change what trains" in train.refused(
        *options, "trainer.total_training_steps=3", folder=run.folder
    )


@pytest.mark.parametrize(
    ("family", "frozen"), [("qwen3_vl", True), ("qwen3_vl_moe", False), ("qwen3_vl_moe", True)]
)
def test_lora_leaves_a_frozen_tower_alone(train, seeing, vision_folder, tmp_path, family, frozen):
    options = [*seeing(family), "M.lora_rank=2", "M.exclude_modules=[q_proj]", "trainer.save_freq=2"]
    run = train(*options, f"M.freeze_vision_tower={frozen}", "A.use_kl_loss=true")
    assert max(run.series("training/rollout_logprobs_diff_mean")) < 1e-4
    assert export.main([str(run.folder / "global_step_2"), str(tmp_path / "out")]) == 0
    trained, start = plain_vision_model(tmp_path / "out"), plain_vision_model(vision_folder(family))
    assert torch.equal(tower(trained), tower(start)) == frozen
    ours, theirs = (model.model.language_model.layers[0].self_attn for model in (trained, start))
    assert torch.equal(ours.q_proj.weight, theirs.q_proj.weight)
    assert not torch.equal(ours.v_proj.weight, theirs.v_proj.weight)
    merged = PeftModel.from_pretrained(start, run.folder / "final_model/lora_adapter").merge_and_unload()
    torch.testing.assert_close(flat(merged.parameters()), flat(trained.parameters()))


@pytest.mark.parametrize("family", ["qwen3_5", "glm4v"])
def test_a_tower_on_demand_is_used_and_trained_only_for_rows_with_images(train, seeing, family):
    model, rows = seeing(family)
    validation = rows.replace("train_files", "val_files")

    def tower_use(*keys):
        planner = planner_of(train, model, *keys)
        actor = planner.workers.actor
        trained = [name for name, weight in meta_model_of(actor).named_parameters() if weight.requires_grad]
        return actor.images is not None, any(".visual." in name for name in trained)

    for lora in ([], ["M.lora_rank=2"]):
        assert tower_use(*lora) == (False, False)
        assert tower_use(*lora, validation) == tower_use(*lora, rows, FROZEN) == (True, False)
        assert tower_use(*lora, rows) == (True, True)


def test_a_critic_keeps_the_tower_that_it_drops_for_text(train, seeing):
    keys = ["algorithm.adv_estimator=gae", "trainer.total_training_steps=1", "trainer.save_freq=1"]
    saved = FileSystemReader(train(*seeing("qwen3_5"), *keys).folder / "global_step_1/critic").read_metadata()
    assert any("visual." in name and "exp_avg" in name for name in saved.state_dict_metadata)


def test_a_limit_on_pixels_works_by_itself(train, seeing):
    limited = train(
        *seeing("qwen2_vl"), "+data.mm_processor_kwargs.max_pixels=256", "trainer.total_training_steps=1"
    )
    assert {line["prompt_ids"].count(VOCABULARY) for line in limited.dump(1)} - {0} == {2}
    assert limited.series("training/rollout_logprobs_diff_mean")[0] < 1e-4


def test_every_way_of_storing_an_image_gives_the_same_prompts(train, vision_folder, tmp_path):
    (tmp_path / "data").mkdir()
    for index in range(4):
        (tmp_path / f"data/{index}.png").write_bytes(picture(seed=index))
    entries = ["0.png", [{"image": f"file://{tmp_path}/data/1.png"}], [{"bytes": None, "path": "data/2.png"}]]
    rows = [pictured(i, images=None, pictures=e) for i, e in enumerate([*entries, [inline(picture(seed=3))]])]
    rows[1]["prompt"][0]["content"] = [
        {"type": "image", "text": None},
        {"type": "text", "text": "Question 1"},
    ]

    def prompts(*keys):
        planner = planner_of(train, f"M.path={vision_folder('idefics3')}", *keys)
        return [(prompt.token_ids, prompt.images()) for prompt in planner.training.prompts]

    file = write_rows(tmp_path / "data/rows.jsonl", rows)
    expected = prompts(parquet(tmp_path / "rows.parquet", map(pictured, range(4))))
    assert prompts(f"data.train_files={file}", "data.image_key=pictures") == expected
    assert [image.data for _, (image,) in expected] == [picture(seed=index) for index in range(4)]


@pytest.mark.parametrize("side", ["left", "right", "middle"])
def test_truncation_cuts_only_text(train, vision_folder, tmp_path, side):
    text = "a" * 30 + "<image>" + "b" * 30 + "<image>" + "c" * 30
    rows = (pictured(index, text, images=[picture(), picture(16, 40)]) for index in range(4))
    options = [f"M.path={vision_folder('qwen2_vl')}", parquet(tmp_path / "long.parquet", rows)]
    options += [f"data.truncation={side}", "trainer.total_training_steps=1"]
    prompt = planner_of(train, *options, "data.max_prompt_length=40").training.prompts[0]
    (pad, _, start, end), ids = range(VOCABULARY, VOCABULARY + 4), list(prompt.token_ids)
    assert len(ids) == 40
    assert [token for token in ids if token >= VOCABULARY] == [
        start,
        *[pad] * 6,
        end,
        start,
        *[pad] * 10,
        end,
    ]
    assert [place for image in prompt.images() for place in image.span] == [
        place for place, token in enumerate(ids) if token == pad
    ]
    run = train(*options, "data.max_prompt_length=40")
    assert ids in [line["prompt_ids"] for line in run.dump(1)]
    assert run.series("training/rollout_logprobs_diff_mean")[0] < 1e-4
    assert "row 1: the images alone have 20 tokens" in refused_by(
        "training", train, *options, "data.max_prompt_length=20"
    )


def floats():
    PIL.Image.new("F", (16, 16), 0.5).save("floats.tiff")
    return "floats.tiff"


def too_large():
    PIL.Image.new("1", (9000, 9000)).save("large.png")
    return "large.png"


@pytest.mark.parametrize(
    ("text", "images", "message"),
    [
        ("<image>", ["absent.png"], "images[0]: there is no file 'absent.png'"),
        ("<image>", ["."], "images[0]: there is no file"),
        ("<image>", ["a\0" * 5000], "images[0]: there is no file"),
        ("<image><image>", [inline(picture()), inline(picture()[:200])], "images[1] is damaged"),
        ("<image>", [inline(b"%!PS-Adobe-3.0 EPSF-3.0")], "images[0] is not an image"),
        ("<image>", ["data:image/png;base64,*"], "images[0] is damaged"),
        ("<image>", too_large, "images[0] has more than 67,108,864 pixels"),
        ("<image>", floats, "images[0] has 32-bit pixels"),
        ("<image>", [None], "images[0] is None"),
        ("<image>", [{"image": "a.png", "max_pixels": 9}], "images[0] has the field 'max_pixels'"),
        ("<image>", [inline(picture(2000, 4))], "the model's processor cannot take an image of 2000 x 4"),
        (
            "<image><image>",
            [inline(picture())],
            "the prompt has 2 placeholders for images, but the row has 1",
        ),
        ("None", [inline(picture())], "the prompt has 0 placeholders for images, but the row has 1"),
        ("<image>", [], "the prompt has 1 placeholders for images, but the row has 0"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_bad_image_names_its_row(train, vision_folder, no_weights, tmp_path, text, images, message):
    rows = [*map(chat_row, range(4)), chat_row(4, text, images=images() if callable(images) else images)]
    file = write_rows(tmp_path / "bad.jsonl", rows)
    assert f"line 5: {message}" in refused_by(
        "training", train, f"M.path={vision_folder('qwen2_vl')}", f"data.train_files={file}"
    )


def test_nothing_is_fetched(train, vision_folder, no_weights, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.png"
        part = chat_row(0, [{"type": "image", "image": url}], images=[inline(picture())])
        entries = (url, {"image": url}, {"path": url}, {"url": url}, {"image_url": {"url": url}})
        for row in (part, *(chat_row(0, "<image>", images=[entry]) for entry in entries)):
            file = write_rows(tmp_path / "far.jsonl", [row] * 4)
            assert "line 1: " in refused_by(
                "training", train, f"M.path={vision_folder('idefics3')}", f"data.train_files={file}"
            )
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_settings_that_cannot_serve_images_are_refused(train, seeing, model_folder, no_weights):
    assert "row 1: images[0] is an image, but" in refused_by("training", train, seeing()[1])
    assert "do_image_splitting" in refused_by(
        "renderer", train, *seeing(), "+data.mm_processor_kwargs.do_image_spliting=false"
    )
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        assert "Images cannot be sent" in train.refused(*seeing(), f"R.server_url={url}")


def test_an_image_that_changes_during_a_run_stops_it(train, vision_folder, tmp_path):
    (tmp_path / "a.png").write_bytes(picture())
    (tmp_path / "spoil.py").write_text("def compute_score(**_):\n    return open('a.png', 'a').write(' ')\n")
    file = write_rows(tmp_path / "rows.jsonl", [chat_row(i, "<image>", images=["a.png"]) for i in range(4)])
    options = [f"M.path={vision_folder('idefics3')}", f"data.train_files={file}", "FN.path=spoil.py"]
    assert "has changed since the run began" in train.refused(*options)


def test_the_generated_task_shows_what_its_answer_says(tmp_path):
    shapes.main(["--local_save_dir", str(tmp_path), "--rows", "60"])
    rows = [
        record.fields for side in ("train", "test") for record in read_records(tmp_path / f"{side}.parquet")
    ]
    assert len({row["images"][0]["bytes"] for row in rows}) == len(rows) == 60
    fills = {"triangle": (0.45, 0.56), "star": (0.3, 0.42), "circle": (0.75, 0.81), "square": (0.68, 1.01)}
    assert {row["extra_info"]["asked"] for row in rows} == {"count", "colour", "shape"}
    for row in rows:
        image, truth = decode(row["images"][0]["bytes"]), row["reward_model"]["ground_truth"]
        quarters = (image.crop((x, y, x + 128, y + 128)) for x in (0, 128) for y in (0, 128))
        drawn = [quarter for quarter in quarters if len(quarter.getcolors()) > 1]
        (area, colour), _ = sorted(drawn[0].getcolors(), key=lambda pair: sum(pair[1]))
        left, top, right, bottom = drawn[0].point(lambda value: 255 - value).getbbox()
        fill = area / ((right - left) * (bottom - top))
        if row["extra_info"]["asked"] == "shape":
            assert fills[truth][0] < fill < fills[truth][1]
        else:
            assert truth == str(len(drawn)) or shapes._COLOURS[truth] == colour
