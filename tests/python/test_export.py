"""`flatshard export` turns any checkpoint into a folder that Transformers loads."""

import shutil

import pytest
import torch
import transformers
from support import Job, command, refusal, succeed


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path, tie_word_embeddings=True)


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_checkpoint_exports_as_the_model_of_that_step(job):
    start = job.train("start", steps=1) / "model"
    (start / "tokenizer.json").write_text('{"mine": 1}')
    options = {"model": start, "ranks": 3, "schedule": "constant"}
    job.train(save_every=2, **options)
    short = job.train("short", steps=2, **options)
    shutil.rmtree(start)

    succeed(command("export", job.out, to=job.folder / "last"))
    assert files_of(job.folder / "last") == files_of(job.out / "model")
    assert (job.folder / "last" / "tokenizer.json").read_text() == '{"mine": 1}'
    succeed(command("export", job.out, to=job.folder / "by step", step=2))
    succeed(command("export", job.out / "checkpoints/step-00000002/", to=job.folder / "by path"))
    assert files_of(job.folder / "by step") == files_of(short / "model")
    assert files_of(job.folder / "by path") == files_of(short / "model")

    (job.out / "checkpoints" / "step-00000004" / "shard-00002.safetensors").unlink()
    done = succeed(command("export", job.out, to=job.folder / "older"))
    assert "passing over a damaged checkpoint" in done.stderr
    assert files_of(job.folder / "older") == files_of(short / "model")
    assert "shard-00002" in refusal(command("export", job.out, to=job.folder / "none", step=4))


def test_bf16_in_several_files(job):
    job.train(ranks=2)
    to = job.folder / "half"
    succeed(command("export", job.out, to=to, dtype="bf16", max_file_bytes=9000))
    assert len(list(to.glob("model-*.safetensors"))) > 3
    half = transformers.AutoModelForCausalLM.from_pretrained(to)
    full = transformers.AutoModelForCausalLM.from_pretrained(job.out / "model")
    assert half.dtype == torch.bfloat16
    for name, weight in full.named_parameters():
        assert torch.equal(half.get_parameter(name), weight.bfloat16()), name


def test_refusals(job):
    job.train()
    to = job.folder / "to"
    assert "already exists" in refusal(command("export", job.out, to=job.out / "model"))
    assert "no checkpoint of step 3, only of 4" in refusal(
        command("export", job.out, to=to, step=3)
    )
    assert "neither a run" in refusal(command("export", job.folder, to=to))
    assert "--to is required" in refusal(command("export", job.out))
    assert not to.exists()


def test_weights_that_are_not_finite_are_not_exported(job):
    assert "no model was written" in refusal(job.command(steps=1, lr=1e39))
    to = job.folder / "to"
    assert "had diverged by step 1" in refusal(command("export", job.out, to=to))
    assert not list(job.folder.glob("to*/"))
