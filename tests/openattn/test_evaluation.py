import json
import math
import shutil
from types import SimpleNamespace
from unittest import mock

import pytest
import tokenizers
import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

import openattn_plugin as openattn
from benchmarks.openattn_rivals import RIVALS, rivals_at
from openattn_plugin.cli.app import main
from openattn_plugin.cli.chat import Chat
from openattn_plugin.cli.evaluation.lookup import lookup_cases
from openattn_plugin.cli.evaluation.ruler import ruler_cases
from openattn_plugin.cli.evaluation.summary import mean_interval, share_interval, summarise_answers
from openattn_plugin.cli.recipe import Recipe
from openattn_plugin.kv_cache.index_file import read_cluster_sizes
from tests.openattn.tiny import llama, tokens, with_cache
from tests.support import error, run_command

TEXT = "".join(f"Ferry {n} leaves pier {n * n % 7} at {n % 24}:{n % 60:02}.\n" for n in range(40))


@pytest.fixture
def evaluate(chat_model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")

    def run(*options):
        sizes = ["--context", 400, "--tokens", 20, "--documents", 2, "--questions", 2]
        code = run_command(main, "evaluate", "--model", chat_model, "--device", "cpu", "--json", *sizes, *options)
        out, messages = capsys.readouterr()
        return json.loads(out) if code == 0 else messages

    return run


def test_the_divergence_is_that_of_a_plain_loop(evaluate, chat_model, tmp_path):
    results = evaluate("--text", "text.txt", "--budget", 0.1, "--budget", 1, "--preset", "paper", "--preset", "default")
    chat = Chat(Recipe(model=str(chat_model)), torch.device("cpu"))
    token_ids, model = torch.tensor([chat.tokenizer.encode(TEXT)[:420]]), chat.model.requires_grad_(False)
    dense = model(token_ids).logits[0, 400:].log_softmax(-1)
    with openattn.apply(model, budget=0.1) as run:
        keywords = with_cache(model, openattn.index(model, token_ids[:, :400]))
        sparse = torch.cat([model(token, **keywords).logits[0] for token in token_ids[:, 400:].split(1, 1)])
    rows = {(row["method"], row["budget"]): row for row in results["texts"]}
    found = rows["default", 0.1]
    expected = (dense.exp() * (dense - sparse.log_softmax(-1))).sum(-1).mean().item()
    assert found["divergence"] == pytest.approx(expected, rel=0.02)
    assert found["divergence_interval"][0] <= found["divergence"] <= found["divergence_interval"][1]
    assert found["agreement"] == pytest.approx((dense.argmax(-1) == sparse.argmax(-1)).float().mean().item())
    assert found["bytes_read_in_16_bits"] == pytest.approx(run.report().bytes_read_in_16_bits, rel=0.01)
    assert rows["default", 1]["divergence"] == 0 < rows["paper", 0.1]["divergence"] != found["divergence"]
    assert json.loads((tmp_path / "outputs/openattn/results.json").read_text()) == results
    assert (tmp_path / "outputs/openattn/quality.png").read_bytes().startswith(b"\x89PNG")


def test_an_interrupted_run_resumes_and_other_settings_are_measured_anew(evaluate):
    whole, answer, asked = evaluate("--budget", 0.1, "--out", "whole"), Chat.answer, []

    def interrupted_once(*arguments):
        asked.append(arguments)
        if len(asked) == 6:
            raise KeyboardInterrupt
        return answer(*arguments)

    with mock.patch.object(Chat, "answer", interrupted_once):
        assert isinstance(evaluate("--budget", 0.1), str)
        assert evaluate("--budget", 0.1) == whole
        assert len(asked) == 2 * 2 * 2 + 1
        assert "--force" in evaluate("--budget", 0.1)
        evaluate("--budget", 0.1, "--sparse-questions", "--force")
        assert len(asked) == 9 + 4  # Dense's answers still hold.
    assert [(row["method"], row["questions"]) for row in whole["tasks"]["lookup"]] == [("dense", 4), ("default", 4)]


def test_a_changed_model_or_a_damaged_measurement_is_measured_anew(evaluate, chat_model, tmp_path):
    shutil.copytree(chat_model, tmp_path / "model")
    options = "--model", "model", "--text", "text.txt", "--budget", 0.1, "--force"
    first = evaluate(*options)
    (file,) = (tmp_path / "outputs/openattn/measurements").iterdir()
    file.write_text("{}")
    assert evaluate(*options) == first
    model = AutoModelForCausalLM.from_pretrained(chat_model)
    model.model.layers[1].self_attn.q_proj.weight.data *= 2
    model.save_pretrained(tmp_path / "model")
    assert evaluate(*options)["texts"][0]["divergence"] != first["texts"][0]["divergence"]


@pytest.mark.parametrize("option", [["--geometry", "smollm2-135m"], ["--backend", "triton"]])
def test_a_method_that_cannot_run_is_refused_before_a_document_is_read(evaluate, tmp_path, option):
    assert "Error: " in evaluate("--budget", 0.1, *option)
    assert not any((tmp_path / "outputs/openattn/measurements").iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--task", "needle"], "no task 'needle'"),
        (["--task", "vt"], "at least 2,048"),
        (["--out", "."], "Can't write"),
        (["--budget", 0], "budget"),
        (["--preset", "best"], "preset must be"),
        (["--text", "missing.txt"], "Can't read"),
        (["--text", "text.txt", "--context", 1020], "takes under 1,024"),
        (["--context", 1025], "takes under 1,024"),
        (["--text", "short.txt"], "has 5 tokens, and 420 are needed"),
    ],
)
def test_bad_input_is_one_line_before_the_weights_load(evaluate, tmp_path, options, message):
    (tmp_path / "short.txt").write_text("Ferry")
    (tmp_path / "measurements").touch()
    with mock.patch.object(Chat, "model", None):
        (line,) = evaluate(*options).splitlines()
    assert message in line


def test_a_lookup_question_has_one_answer_in_its_document_and_more_questions_keep_the_first():
    (case,), (longer, _) = lookup_cases(len, 3000, 1, 5), lookup_cases(len, 3000, 2, 9)
    assert 2950 < len(case.document) <= 3000
    assert (case.document, [q.text for q in case.questions]) == (
        longer.document,
        [q.text for q in longer.questions[:5]],
    )
    for question in case.questions:
        (line,) = (line for line in case.document.splitlines() if line.startswith(question.text))
        value = line.removeprefix(question.text)
        assert [question.score(text) for text in (value + "\nx", value + "0", value[:-1], "")] == [1, 0, 0, 0]


@pytest.mark.parametrize(("task", "questions"), [("niah_multikey_2", 3), ("fwe", 1), ("vt", 1)])
def test_ruler_comes_from_lm_eval_and_is_the_same_each_time(task, questions):
    by_word = tokenizers.Tokenizer(tokenizers.models.WordLevel({"word": 0}, "word"))
    by_word.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=by_word)
    with mock.patch("nltk.download"):  # Only the tasks with essays use what it fetches.
        (case,), (again,) = (ruler_cases(task, tokenizer, 2048, 1, 3) for _ in range(2))
    assert case.document == again.document
    assert len({question.text for question in case.questions}) == questions
    for question in case.questions:
        assert all(expected in case.document for expected in question.expected)
        assert (question.score(" ".join(question.expected).upper()), question.score("none")) == (1, 0)
        if task == "niah_multikey_2":
            key = question.text.partition(" for ")[2].partition(" mentioned")[0]
            assert f" for {key} is: {question.expected[0]}." in case.document
            assert key in question.answer_start


def test_a_task_may_have_the_models_whole_context(evaluate):
    rows = evaluate("--context", 1024, "--budget", 0.1, "--documents", 1)["tasks"]["lookup"]
    assert [row["questions"] for row in rows] == [2, 2]
    assert 0.08 < rows[1]["rows_read"] <= 0.1


@pytest.mark.parametrize(("name", "expected"), [("qa_1", 1), ("niah_multivalue", 0.5)])
def test_any_one_reference_answers_a_qa_question(name, expected):
    from lm_eval.tasks.ruler.common_utils import process_results_part

    sample = {"input": "text\nWhere?", "gen_prefix": "", "outputs": ["Oslo", "in Norway"], "max_length": 4096}
    config = SimpleNamespace(generation_kwargs={"max_gen_toks": 32})
    task = SimpleNamespace(eval_docs=[sample], process_results=process_results_part, config=config)
    with mock.patch("openattn_plugin.cli.evaluation.ruler._load_task", return_value=task):
        ((_, (question,)),) = ruler_cases(name, None, 4096, 1, 1)
    assert (question.score("oslo"), question.score("Bergen")) == (expected, 0)


def test_intervals_and_kept_answers():
    assert share_interval(8, 10) == pytest.approx([0.4902, 0.9433], abs=1e-4)
    low, high = mean_interval([torch.randn(16_000).tolist()])
    assert high - low == pytest.approx(2 * 1.96 / math.sqrt(16_000), rel=0.15)
    assert mean_interval([[0.0, 1.0] * 8]) == pytest.approx([0.25, 0.75], abs=0.07)
    reads = {"sparse_calls": 0, "rows_read": 1, "bytes_read_in_16_bits": 1, "backend": "none", "prefill_density": 1}
    found, dense = ([reads | {"score": score} for score in own] for own in ([1, 0, 1, 0.4], [1, 1, 0, 0.4]))
    summary = summarise_answers(found, dense)
    assert (summary["kept"], summary["right_when_dense"], summary["accuracy"]) == (2, 3, 0.6)


def test_a_rival_that_reads_nearly_all_is_nearly_dense_and_the_oracle_is_the_best_of_them():
    model, document, question = llama(), tokens(600), tokens(30)
    dense, errors = model(torch.cat([document, question], dim=1)).logits[:, 600:], {}
    for method in rivals_at([0.3, 0.999]):
        with method.start(model):
            cache = openattn.index(model, document)
        with method.start(model, sparse_questions=True):
            found = model(question, **with_cache(model, cache)).logits
        errors.setdefault(method.name, []).append(error(found, dense))
    assert errors.keys() == RIVALS.keys()
    assert all(large < small / 2 for small, large in errors.values())
    assert min(errors, key=errors.get) == "oracle top-k"


@pytest.mark.parametrize(("preset", "heads", "edge_rows"), [("default", 2, 9), ("paper", 4, 2)])
def test_inspect_an_index(tmp_path, capsys, preset, heads, edge_rows):
    model, file = llama(name_or_path="tiny/llama"), tmp_path / "index.safetensors"
    with openattn.apply(model, budget=0.1, preset=preset):
        openattn.index(model, tokens(400)).save(file)
    assert run_command(main, "inspect", file, "--json", "--plot", tmp_path / "sizes.svg") == 0
    values = json.loads(capsys.readouterr().out)
    assert (values["model"], values["tokens"], values["preset"], values["budget"]) == ("tiny/llama", 400, preset, [0.1])
    for sizes in read_cluster_sizes(file):
        assert sizes.view(heads, *values["clusters"]).sum(1).tolist() == [400 - edge_rows] * heads
    assert "tokens in a cluster" in (tmp_path / "sizes.svg").read_text()


def test_inspect_a_geometry_an_index_with_no_clusters_and_something_else(tmp_path, monkeypatch, capsys, chat_model):
    monkeypatch.chdir(tmp_path)
    model = llama()
    openattn.calibrate(model, [tokens(50)], "[red]mine").save("geometry")
    with openattn.apply(model, budget=1.0):
        openattn.index(model, tokens(40)).save("index")
    for arguments, code, expected in (
        (["geometry", "--plot", "spectra.png"], 0, "[red]mine"),
        (["index"], 0, "too short"),
        (["index", "--plot", "sizes.png"], 1, "no clusters to plot"),
        (["geometry", "--plot", "spectra.png"], 1, "--force"),
        ([chat_model / "model.safetensors"], 1, "something else"),
    ):
        assert run_command(main, "inspect", *arguments) == code
        assert expected in "".join(capsys.readouterr())
