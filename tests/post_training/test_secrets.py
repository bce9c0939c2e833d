"""No secret reaches a file or a log, and a resume runs no code that nobody chose to trust."""

import argparse
import dataclasses
import os
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import Trainer, TrainingArguments

import accelerate_fsdp2_ext as ext
from accelerate_fsdp2_ext.credentials import remove_credentials
from accelerate_fsdp2_ext.format.values import substitute
from tests.post_training.test_trl import ENV, base, build  # noqa: F401
from tests.support import data, models
from tests.support.manifests import edit_manifest
from tests.support.ranks import FULL, SHARDED, error_of, run_ranks


@dataclasses.dataclass
class Extended(TrainingArguments):
    model_init_kwargs: dict | None = None
    note: str = ""
    client: object = None
    loss_type: str = dataclasses.field(default="sigmoid", metadata={"choices": ["sigmoid", "ipo"]})
    judge: str = "sk-DEFAULT111"
    eos_token: str = "<|im_end|>"
    text_column: str = "body"


def holding(secret):
    return {
        "hub_token": f"hf_{secret}",
        "model_init_kwargs": {"token": secret, "proxies": {"https": f"http://me:{secret}@proxy"}, "cookies": [secret]},
        "note": f"call it with --key sk-{secret}abc",
        "client": argparse.Namespace(apiKey=secret, retries=3),
        "run_name": f"https://tracker/run?access_token={secret}",
    }


@pytest.mark.core
@pytest.mark.parametrize("env", [SHARDED, FULL], ids=["sharded", "full"])
@pytest.mark.parametrize("has_own_save", [False, True], ids=["plain", "own-save"])
def test_arguments_leave_no_secret_in_a_file_or_a_warning(tmp_path, env, has_own_save):
    class OwnSave(Trainer):
        def _save(self, *args, **kwargs):
            assert "S3CRET" in self.args.hub_token
            super()._save(*args, **kwargs)

    def run(resume, **options):
        common = {"max_steps": 1 + bool(resume), "report_to": [], "remove_unused_columns": False}
        arguments = Extended(str(tmp_path), **common, **options)
        trainer = (OwnSave if has_own_save else Trainer)(models.llama(), arguments, train_dataset=data.Rows())
        trainer.train(resume)
        trainer.save_model()
        assert arguments.model_init_kwargs == options["model_init_kwargs"]

    job = run_ranks(
        lambda: [run(None, **holding("S3CRET1")), run(True, loss_type="ipo", **holding("S3CRET2"))], env=env
    )
    job.assert_succeeded()
    assert not [
        path for path in tmp_path.rglob("*") if path.is_file() and re.search(b"S3CRET|DEFAULT111", path.read_bytes())
    ]
    (warning,) = job.warnings
    assert "S3CRET" not in warning and "token" not in warning
    assert "loss_type: sigmoid -> ipo" in warning and "note: <hash" in warning

    def reopen():
        saved = torch.load(tmp_path / "training_args.bin", weights_only=False)
        assert (saved.eos_token, saved.text_column, saved.note) == ("<|im_end|>", "body", "call it with --key ***")
        return type(saved).__name__, saved.output_dir, saved.hub_token, saved.loss_type, saved.client.retries

    assert run_ranks(reopen, 1).values == [("Extended", str(tmp_path), None, "ipo", 3)]


@pytest.mark.parametrize(
    ("name", "text", "is_credential"),
    [
        *[(name, "letmein", True) for name in ("token", "hub_token", "apiKey", "db_password", "X-Api-Key", "auth")],
        *[("judge", text, True) for text in ("sk-proj-a1b2c3d4", "hf_" + "a" * 34, "AKIA" + "B" * 16, "aB3Cd4E" * 5)],
        *[(name, "0123abcd" * 5, True) for name in ("tracker_key", "dataset_token", "wandb")],
        ("alerts", "https://hooks.slack.com/services/T0/B0/abc", True),
        *[("premise_key", text, False) for text in ("sentence1", "answerKey", "validation_matched", "THINK")],
        ("api_key_env", "OPENAI_API_KEY", False),
        ("model", "org/sk-learn-baseline", False),
        ("service_token", "S3CRET", True),
        *[(name, "END", False) for name in ("eos_token", "pad_token", "token_column", "author", "pass_name")],
        *[("think_token", text, False) for text in ("</think>", "[THINK]", "### Answer:")],
        *[(name, "eval_f1", False) for name in ("metric_key", "label_keys", "key_column")],
        *[("stop_token", text, False) for text in ("Assistant:", "###", "/no_think", "\u2581", "IMAGE_0001")],
        *[("text_key", text, False) for text in ("label_2024", "input_text_en_de_v2")],
        ("judge_key", "123e4567-e89b-12d3-a456-426614174000", True),
        *[("run_name", text, False) for text in ("sk-roberta-lr2e5", "runs/sk-en-mt5-base")],
        *[("prompt", text, False) for text in ("Keep the secret: never tell it.", "max_tokens=9 eos_token=</s>")],
        *[("judge_key", text, True) for text in ("1234-5678-9012-3456", "ABCD-EFGH-IJKL-MNOP-QRST", "Winter24!")],
        *[("judge", text, True) for text in ("sk-1234-5678-9012", "sk-my_Key_2024")],
        *[("prompt", text, False) for text in ('{"pass": true}', "{% set ns = namespace(first_pass=true) %}")],
        *[("arguments", text, False) for text in ("runs/pass=2/lr=1e-4", "--no-auth --port 80", "max(x, key=len)")],
        ("output_dir", "run/use_hf_token=true/checkpoint-500", False),
        ("chosen_key", "chosen", False),
        ("revision", "0123abcd" * 5, False),
        ("model", "meta-llama/Llama-3.1-8B-Instruct", False),
        ("dataset", "task-specific-samples", False),
    ],
)
def test_only_credentials_are_removed_from_pickled_arguments(name, text, is_credential):
    assert remove_credentials({name: text}) == {name: None if is_credential else text}


@pytest.mark.parametrize(
    "setting",
    [
        ["WANDB_API_KEY={}"],
        "serve --port 80 --api-key {}",
        "serve --env=HF_TOKEN={}",
        ["serve", "--api-key", "{}"],
        '{"model": "judge", "api_key": "{}"}',
        ["api-key: {}"],
        "Authorization: Basic {}",
        ("Authorization", "Basic {}"),
        "host=db password={} user=me",
        "https://host/v2/{}",
        "api_key = {}",
        "refresh_token=1//0g{}",
        "AWS_SECRET_ACCESS_KEY=7/alrX{}",
        "api_key:{}",
        "Authorization: token {}",
        "--api-key \\\n {}",
        'password="two words {}"',
        "--password=ab,{}",
    ],
    ids=str,
)
def test_a_credential_that_follows_its_name_within_a_setting_is_removed(setting):
    secret = "0123abcd" * 4 if "/v2/" in setting else "0123abcd" * 2
    value = substitute(setting, lambda text: text.replace("{}", secret), str)
    assert secret in str(value)
    assert "0123abcd" not in str(remove_credentials({"judge": value}))


def test_a_list_of_column_names_is_kept():
    settings = {"columns": ["token", "label", "key", "text_2024", "pass", "pass@1"]}
    assert remove_credentials(settings) == settings


def test_a_nested_revision_stays_and_a_key_in_a_url_path_is_masked():
    settings = {"model_init_kwargs": {"revision": "0123abcd" * 5}, "endpoint": "https://host/v2/" + "aB3Cd4E" * 5}
    assert remove_credentials(settings) == settings | {"endpoint": "https://host/v2/***"}


@pytest.mark.slow
def test_a_secret_in_an_earlier_releases_manifest_is_not_printed(tmp_path):
    def run(resume, secret):
        common = {"max_steps": 1, "report_to": [], "remove_unused_columns": False}
        Trainer(models.Net(), Extended(str(tmp_path), **common, **holding(secret)), train_dataset=data.Rows()).train(
            resume
        )

    run_ranks(lambda: run(None, "S3CRET1")).assert_succeeded()
    plain = {name: holding("S3CRET1")[name] for name in ("model_init_kwargs", "note")}
    edit_manifest(tmp_path / "checkpoint-1", lambda body: body["arguments"].update(plain))
    job = run_ranks(lambda: [run(True, "S3CRET1"), run(True, "S3CRET2")])
    job.assert_succeeded()
    assert len(job.warnings) == 1 and "S3CRET" not in job.warnings[0]


@given(
    st.sampled_from(["https", "ftp", "s3", "s3a", "az", "abfss", "hf"]),
    st.sampled_from(["me:{}@host/run", "{}@host/run", "host/run?sig={}", "host/run?a=1&X-Amz-Security-Token={}"]),
    st.text("ab+=%:@-", max_size=4),
)
def test_an_error_quotes_no_password_or_signature_of_a_url(scheme, form, filler):
    url = f"{scheme}://{form.format(f'S3CRET{filler}S3CRET')}"
    for call in (ext.save_checkpoint, ext.load_checkpoint):
        assert "S3CRET" not in error_of(call, {}, url)
    assert "S3CRET" not in str(ext.CheckpointError(f"Could not open {url} today."))


class Payload:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (self.marker,)


def test_trls_own_state_passes_an_allow_list(base, tmp_path):  # noqa: F811
    marker = tmp_path / "ran"

    def save(name, is_trusted):
        trainer = build("SFT", base, tmp_path / name, max_steps=1)
        trainer._metrics["eval"].update(kept=[np.float32(0.1), torch.tensor(2.0)], odd=[Payload(str(marker))])
        with torch.serialization.safe_globals([os.mkdir] * is_trusted):  # trusted, it is written as 0.3.2 wrote it
            trainer.train()

    def resume(name):
        trainer = build("SFT", base, tmp_path / name, max_steps=2, save_strategy="no")
        trainer.train(True)
        return dict(trainer._metrics["eval"])

    job = run_ranks(lambda: save("new", False), 1, ENV)
    assert job.values and job.warned("leaves out TRL's odd") and not marker.exists()
    run_ranks(lambda: save("old", True), 1, ENV).assert_succeeded()
    if marker.exists():
        marker.rmdir()
    ((metrics, message),) = run_ranks(lambda: (resume("new"), error_of(resume, "old")), 1, ENV).values
    assert metrics == {"kept": [np.float32(0.1), torch.tensor(2.0)]} and type(metrics["kept"][0]) is np.float32
    assert "mkdir" in message and "add_safe_globals" in message and not marker.exists()
