"""Each `python -m experiments.NAME` of the manual runs as written, in a copy of the checkout and at a small size."""

import json
import shutil
from statistics import geometric_mean, median

import pytest
from PIL import Image

import credit
from experiments.records import read_records
from tests.helpers import ROOT, python
from tests.manual.pages import script_commands

COPIED = ("credit", "estimators", "kernels", "paper_figures", "experiments", "docs", "notebooks")
QUESTIONS = ["What is France's capital?", "Who makes honey?", "What colour is the sky?"]
ANSWERS = ["Paris is the capital. It lies on the Seine.", "Bees make honey. They live in hives.", "Blue. Or grey."]
slow = pytest.mark.slow


@pytest.fixture
def checkout(tmp_path):
    for name in COPIED:
        shutil.copytree(ROOT / name, tmp_path / name, symlinks=True)
    shutil.copy(ROOT / "README.md", tmp_path)
    return tmp_path


@pytest.fixture
def run(request, checkout):
    """Run the manual's commands for the script that the test is named after, and return what each printed."""
    script = request.node.name.removeprefix("test_")

    def run_commands(*shorter):
        printed = []
        for arguments in script_commands()[script]:
            words = [ROOT if word == "CHECKOUT" else word for word in arguments]
            done = python("-m", f"experiments.{script}", *words, *shorter, cwd=checkout, PYTHONPATH=str(checkout))
            assert done.returncode == 0, done.stdout + done.stderr
            printed.append(done.stdout)
        return printed

    return run_commands


@pytest.fixture
def feedback_file(checkout):
    """A stand-in for FineGrainedRLHF's file, in which the first word of each answer is an error."""
    records = []
    for question, answer in zip(QUESTIONS, ANSWERS, strict=True):
        predictions = {f"prediction {number}": answer for number in range(1, 5)}
        errors = [{"start": 0, "end": answer.index(" ")}]
        records.append({"question": question, **predictions, "feedback": {"errors": errors}})
    (checkout / "dev_feedback.json").write_text(json.dumps(records))


def read(file):
    return json.loads(file.read_text())


def erase_tables(page):
    lines = page.read_text().splitlines(keepends=True)
    page.write_text("".join(line for line in lines if not line.startswith("|")))


def table_rows(page):
    return {line for line in page.read_text().splitlines() if line.startswith("|")}


def assert_rows_are_committed(checkout, page):
    """The script wrote rows in the page, whose tables were erased, and the committed page has each."""
    written = table_rows(checkout / page)
    assert written
    assert written <= table_rows(ROOT / page)


def test_every_script_that_the_manual_names_has_a_test():
    assert [script for script in script_commands() if f"test_{script}" not in globals()] == []


@slow
def test_benchmark_leaderboard(run, checkout):
    file = checkout / "experiments/results/benchmarks/word_problems.jsonl"
    records = read_records(file)
    (recorded,) = [record for record in records if record["estimator"] == "tempo"]
    file.write_text("".join(json.dumps(record) + "\n" for record in records if record is not recorded))
    run("--only", "tempo")
    assert read_records(file)[-1] == pytest.approx(recorded | {"gpu": None}, abs=1e-3)


@slow
def test_benchmarks(run, checkout):
    file = checkout / "credit/audits/benchmarks/sentiment.parquet"
    file.unlink()
    run("sentiment", "batches=3", "samples=2")
    assert len(credit.load_benchmark(file).rollouts) == 3 * 16


@slow
def test_distillation_memory(run, checkout):
    run()
    recorded = read(ROOT / "experiments/results/distillation-memory.json")
    for name, result in read(checkout / "memory.json").items():
        if name not in ("machine", "gradients_mib"):
            assert result["mib_beyond_gradients"] == pytest.approx(recorded[name]["mib_beyond_gradients"], rel=0.1)


@slow
def test_explanation_error(run, checkout, feedback_file):
    run("--budget", "256")
    errors = read(checkout / "errors.json")
    assert errors["shap, default"]["tokens"]["error"] < errors["shap, even"]["tokens"]["error"]


@slow
def test_gpu_check(run, checkout):
    run()
    results = read(checkout / "gpu.json")
    assert {name: results[name]["outcome"] for name in results.keys() - {"machine", "targets"}} == {
        "step": "passed",
        "trl": "passed",
    }


@slow
def test_memory_needs(run, checkout):
    erase_tables(checkout / "docs/scaling.md")
    run()
    assert_rows_are_committed(checkout, "docs/scaling.md")


@slow
def test_model_costs(run, checkout, model_folder):
    run("--model", model_folder, "--tokens", "16")
    assert read(checkout / "costs.json")["thr"]["forward_passes"] > 0


@slow
def test_notebook_outputs(run, checkout):
    picture = checkout / "docs/families/ktae.png"
    picture.unlink()
    run("ktae")
    assert Image.open(picture).width == Image.open(ROOT / "docs/families/ktae.png").width


@slow
def test_objective_weights(run, checkout):
    picture = checkout / "docs/objective_weights.png"
    picture.unlink()
    run()
    assert Image.open(picture).size == Image.open(ROOT / "docs/objective_weights.png").size


@slow
def test_pretrained_training(run):
    """Every run is recorded, so nothing trains. `test_tuned_training.py` trains missing ones."""
    lipogram, word_problems, verdicts = run()
    assert lipogram.strip() in (ROOT / "docs/results.md").read_text()
    assert word_problems.strip() in (ROOT / "docs/results.md").read_text()
    assert verdicts.count("needs fewer responses than GRPO") == 4


@slow
def test_readme(run, checkout):
    erase_tables(checkout / "README.md")
    run()
    assert_rows_are_committed(checkout, "README.md")


@slow
def test_same_results(run):
    (printed,) = run("--only", "^estimator (tempo|ktae)$")
    assert "Of 2 cases, 0 differ" in printed


@slow
def test_sentence_annotator(run):
    (printed,) = run("--steps", "1")
    assert "Held-out reward" in printed


@slow
def test_sentiment_training(run, checkout):
    file = checkout / "experiments/results/pretrained/sentiment.jsonl"
    records = read_records(file)
    *_, missing = (record for record in records if record["estimator"] == "uniform")
    file.write_text("".join(json.dumps(record) + "\n" for record in records if record is not missing))
    run()
    made = read_records(file)[-1]
    assert [made[key] for key in ("estimator", "lr", "seed")] == [missing[key] for key in ("estimator", "lr", "seed")]
    assert len(made["curves"]["reward"]) == len(missing["curves"]["reward"])


@slow
def test_span_landing(run, feedback_file):
    (printed,) = run()
    assert printed.count("0 of 3 spans misplaced") == 3


@slow
def test_speed_tables(run, checkout):
    erase_tables(checkout / "docs/performance.md")
    (checkout / "experiments/results/speed.md").unlink()
    run()
    assert_rows_are_committed(checkout, "docs/performance.md")
    full_tables = "experiments/results/speed.md"
    assert (checkout / full_tables).read_text() == (ROOT / full_tables).read_text()


@slow
def test_step_benchmark(run, checkout):
    run("tiny", "--trl-splits", "4", "--rounds", "2")
    beside_trl = read(checkout / "step.json")["tiny"]
    assert len(beside_trl["ours"]["each_step"]) == len(beside_trl["trl_by_micro_batches"]["4"]["each_step"]) == 3

    tiny = read(checkout / "FILE")["tiny"]
    assert [list(pair) for pair in tiny["rounds"]] == [["now", "other"], ["other", "now"]]
    ratios = [pair["now"]["seconds"] / pair["other"]["seconds"] for pair in tiny["rounds"]]
    assert tiny["ratio"] == pytest.approx(geometric_mean(ratios), rel=0.01)
    low, high = tiny["ratio_interval"]
    assert low <= tiny["ratio"] <= high
    for name in ("now", "other"):
        expected = median(pair[name]["seconds"] for pair in tiny["rounds"])
        assert tiny[f"{name}_seconds"] == pytest.approx(expected, rel=0.01)


@slow
def test_stress(run, checkout):
    run("--kills", "1")
    results = read(checkout / "kills.json")
    assert [results[job]["kills"] for job in ("train", "sweep", "search")] == [1, 1, 1]


@slow
def test_tutorial_outputs(run, checkout):
    """The numbers may differ on another CPU, so the tables' first columns are compared."""
    page = "docs/tutorial.md"
    erase_tables(checkout / page)
    run()
    written, committed = ({row.split("|")[1] for row in table_rows(root / page)} for root in (checkout, ROOT))
    assert written == committed
