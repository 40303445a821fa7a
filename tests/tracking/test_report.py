import html
import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxrlhf import cli, config, report
from jaxrlhf.storage.record import make_record
from jaxrlhf.storage.run_folder import RunFolder
from jaxrlhf.tracking.history import read_history
from jaxrlhf.tracking.report import curves, drawing, render_report, summary
from jaxrlhf.tracking.warnings import Watch

pytestmark = pytest.mark.charts
HOSTILE = '"></title></svg><img src=x.png onerror=alert(1)><script>alert(1)</script>{{ 7*7 }} $\\frac{$'
HOSTILE_NAME = "<img src=x.png>$\\frac{$"


def make_run(path, lines=(), *, model="some/model", **settings):
    stage = config.PPO(
        run_dir=str(path),
        steps=50,
        actor=config.Model(model),
        data=[config.Source("prompts.jsonl")],
        rewards=[config.RewardModel("some/judge")],
        **settings,
    )
    run = RunFolder(str(path))
    run.write_record(make_record(stage, {}))
    add_steps(run, lines)
    return run


def add_steps(run, lines, start=1):
    with (run.path / "metrics.jsonl").open("a") as file:
        file.writelines(json.dumps({"step": step, **line}) + "\n" for step, line in enumerate(lines, start))


def sample(prompt, completion, reward, **rewards):
    return {"prompt": prompt, "completion": completion, "reward": reward, "rewards": rewards, "finished": True}


def command(*arguments):
    return cli.run_command(report.main, list(map(str, arguments)))


def text_of(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())


def section(page, name):
    return text_of(re.search(rf'<(\w+) id="{name}".*?</\1>', page, re.DOTALL)[0])


def chart_titles(page):
    return [html.unescape(title) for title in re.findall(r"<figcaption><b>(.*?)</b>", page)]


def drawn(title, *runs):
    charts = curves.charts_of([read_history(run) for run in runs])
    return drawing.draw(next(chart for chart in charts if chart.title == title)).axes[0]


@pytest.fixture(scope="module")
def hostile_page(tmp_path_factory):
    root = tmp_path_factory.mktemp("hostile")
    line = {f"reward/{HOSTILE}": 1, "reward/plain": None, f"time/{HOSTILE}": 1, "time/step": 2, "skipped_updates": 1}
    run = make_run(root / HOSTILE_NAME, [line] * 2, model=f"model {HOSTILE}")
    prompt = [{"role": "user", "content": f"prompt {HOSTILE}"}]
    run.write_samples("rollouts", 1, [sample(prompt, f"early {HOSTILE}", None, **{HOSTILE: None, "plain": 1})])
    run.write_samples("rollouts", 2, [sample(prompt, "late \x1b[2J \ud800 日本語", 1)])
    return render_report([run, make_run(root / "other")])


def assert_is_inert(page):
    for source in ("model", "prompt", "early", "Reward:"):
        assert f"{source} {HOSTILE}" in text_of(page)
    assert f"{HOSTILE_NAME} PPO" in text_of(page)
    assert "late \\x1b[2J \\ud800 日本語" in text_of(page)
    assert not re.search(r"<(script|img|image|link|iframe|object|embed|base|a)\b", page)


def test_hostile_text_stays_text(hostile_page):
    assert_is_inert(hostile_page)


def test_the_page_refers_only_to_itself(hostile_page):
    targets = re.findall(r"""(?:(?:href|src)=["']|url\(|@import)(.)""", hostile_page)
    assert set(targets) == {"#"}
    assert "default-src 'none'" in hostile_page


@pytest.mark.skipif(not shutil.which("chromium") and "CI" not in os.environ, reason="needs chromium on PATH")
def test_a_browser_shows_the_charts_and_keeps_text_as_text(hostile_page, tmp_path):
    # The page may run no script, so another page frames it and asks the browser what it has laid out.
    (tmp_path / "report.html").write_text(hostile_page, encoding="utf-8")
    (tmp_path / "probe.html").write_text("""<iframe src="report.html" width="1200" onload="
        const page = this.contentDocument;
        document.body.textContent = JSON.stringify({
            markup: page.documentElement.outerHTML,
            widths: [...page.querySelectorAll('figure svg')].map(chart => chart.getBoundingClientRect().width),
            lefts: [...page.querySelectorAll('.pair .sample')].map(sample => sample.offsetLeft),
            overflows: [1200, 390].map(width => {
                this.width = width;
                return page.documentElement.scrollWidth > page.documentElement.clientWidth;
            }),
        })"></iframe>""")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []  # Root cannot use the sandbox.
    flags += ["--allow-file-access-from-files", "--dump-dom", (tmp_path / "probe.html").as_uri()]
    result = subprocess.run(["chromium", *flags], capture_output=True, encoding="utf-8", timeout=90, check=True)
    seen = json.loads(text_of(result.stdout))
    assert_is_inert(re.sub(r'aria-label="[^"]*"', "", seen["markup"]))  # Older browsers write < in attributes as it is.
    assert [width > 300 for width in seen["widths"]] == [True]
    assert seen["lefts"][1] > seen["lefts"][0] + 400
    assert seen["overflows"] == [False, False]


def test_charts_show_training_gaps_and_evaluations_with_their_errors(tmp_path):
    def held_out(prefix, reward, error, kl):
        return {f"{prefix}/reward": reward, f"{prefix}/reward_stderr": error, f"{prefix}/kl": kl}

    lines = [
        {"reward/mean": 1, "kl/mean": 0, **held_out("initial", 0.5, 0.25, 0)},
        {"reward/mean": None, "kl/mean": 2, **held_out("eval", None, None, 3)},
        {"reward/mean": 3, "kl/mean": 5},
        {"reward/mean": 4, "kl/mean": 7, **held_out("eval", 6, 0.5, 9)},
    ]
    run = make_run(tmp_path, lines)
    axes = drawn("Reward", run)
    training, evaluations = axes.lines
    assert_allclose(training.get_xydata(), [[1, 1], [np.nan, np.nan], [3, 3], [4, 4]])
    assert training.get_markevery() == [True, False, False, False]
    assert_allclose(evaluations.get_xydata(), [[0, 0.5], [4, 6]])
    assert_allclose(axes.collections[0].get_segments(), [[[0, 0.25], [0, 0.75]], [[4, 5.5], [4, 6.5]]])
    training, evaluations = drawn("Reward against KL", run).lines
    assert_allclose(training.get_xydata(), [[0, 1], [np.nan, np.nan], [5, 3], [7, 4]])
    assert_allclose(evaluations.get_xydata(), [[0, 0.5], [9, 6]])
    assert "Reward 0.500 ± 0.25 → 6.00 ± 0.50 held out, step 0 → 4" in section(render_report([run]), "summary")


@pytest.mark.parametrize(
    ("metrics", "titles"),
    [
        (
            ["reward/mean", "reward/std", "reward/model", "kl/mean", "actor/loss", "critic/loss"],
            ["Reward", "KL from the reference", "Reward against KL", "Actor loss", "Critic loss"],
        ),
        (["reward/a", "reward/b", "completion/length"], ["Completion length", "Reward: a", "Reward: b"]),
        (["loss", "initial/loss"], ["Loss"]),
        (
            ["actor/grad_norm", "actor/learning_rate", "actor/clip_fraction", "sampler/logprob_gap"],
            ["Actor's gradient norm", "Actor's learning rate", "Clip fraction", "Sampler's gap to the trainer"],
        ),
        (["eval/accuracy", "chosen_reward"], ["Accuracy", "Reward of chosen responses"]),
    ],
)
def test_only_metrics_with_data_get_a_chart(tmp_path, metrics, titles):
    page = render_report([make_run(tmp_path, [dict.fromkeys(metrics, 1) | {"pretrain/loss": None}])])
    assert chart_titles(page) == titles
    assert len([ElementTree.fromstring(svg) for svg in re.findall("<svg.*?</svg>", page, re.DOTALL)]) == len(titles)


def test_a_run_without_a_step_shows_its_settings(tmp_path):
    run = make_run(tmp_path)
    (run.path / "metrics.jsonl").unlink()
    page = render_report([run])
    assert "no step has finished yet" in section(page, "summary")
    assert "data[0].path prompts.jsonl" in section(page, "settings")
    assert re.findall("<h2>(.*)</h2>", page) == ["Settings"]


def test_a_long_run_is_averaged_but_keeps_its_spike_and_last_evaluation(tmp_path):
    lines = [{"loss": 101 if step == 1234 else 1, "eval/loss": step} for step in range(1, 4001)]
    [curve] = curves.charts_of([read_history(make_run(tmp_path, lines))])[0].curves
    assert len(curve.training) == curves.MOST_POINTS
    assert_allclose(curve.training[curve.training[:, 1] != 1], [[1220.5, 3.5, 1, 101]])
    assert len(curve.held_out) == curves.MOST_EVALUATIONS
    assert_allclose(curve.held_out[[0, -1], :2], [[1, 1], [4000, 4000]])


def test_each_line_is_read_once_unless_the_run_was_rewound(tmp_path, monkeypatch):
    seen, add = [], Watch.add
    monkeypatch.setattr(Watch, "add", lambda watch, line: seen.append(line["step"]) or add(watch, line))
    run = make_run(tmp_path, [{"loss": 1}, {"loss": 2, "skipped_updates": 1}])
    for part, losses in (('{"step": 3, "lo', [1, 2]), ('ss": 3}\n', [1, 2, 3])):
        with (run.path / "metrics.jsonl").open("a") as file:
            file.write(part)
        assert read_history(run).column("loss").tolist() == losses
    assert seen == [1, 2, 3]
    assert [step for step, _ in read_history(run).warnings] == [2]
    run.rewind(1)
    add_steps(run, [{"loss": loss} for loss in (5, 6, 7, 8)], start=2)
    assert read_history(run).column("loss").tolist() == [1, 5, 6, 7, 8]
    assert read_history(run).warnings == ()


def test_warnings_stand_with_the_step_they_came_at(tmp_path):
    lines = [{"completion/finished": 0.0, "skipped_updates": int(step > 6)} for step in range(1, 9)]
    shown = section(render_report([make_run(tmp_path, lines)]), "warnings")
    assert re.findall(r"Step (\d+)\. (\w+ \w+)", shown) == [("5", "Most completions"), ("7", "A gradient")]


def test_time_adds_up_with_evaluation_outside_the_steps(tmp_path):
    step = {"time/step": 4, "time/generate": 3}
    history = read_history(make_run(tmp_path, [step, step | {"time/eval": 2}]))
    assert summary.time_by_phase(history) == [("generate", 6, 0.6), ("other", 2, 0.2), ("evaluation", 2, 0.2)]


def test_replies_come_from_the_latest_evaluation_while_the_run_goes_on(tmp_path):
    run = make_run(tmp_path, [{"initial/reward": 0}, {"eval/reward": 1}, {}])
    run.write_samples("evaluations", 0, [sample("The film", "was dull", 0.125)])
    run.write_samples("evaluations", 2, [sample("The film", "was fine", 0.75)])
    shown = section(render_report([run]), "completions")
    assert shown.endswith("The film Early reward 0.125 was dull Late reward 0.750 was fine")


def test_a_group_stands_side_by_side_with_the_steps_best_and_worst(tmp_path):
    run = make_run(tmp_path, [{"reward/mean": 1}] * 2)
    flat = [sample("Flat", text, reward) for text, reward in (("top", 9), ("next", 8), ("unscored", None))]
    wide = [sample("Wide", f"text{n}", n - 5, style=n, facts=-5) | {"advantage": n / 10} for n in range(10)]
    run.write_samples("rollouts", 1, flat + wide)  # Step 2's are not written yet.
    group, extremes = section(render_report([run]), "favoured").split("The best and the worst")
    assert "Step 1 The group" in group
    assert "8 of 10 Wide reward 4.00 advantage 0.900 style 9.00 facts -5.00 text9" in group
    assert re.findall(r"text(\d)", group) == list("98763210")
    assert re.findall(r"top|next|text\d|unscored", extremes) == ["top", "text0", "next", "text1", "unscored"]


def test_a_comparison_draws_each_run_and_lists_only_the_settings_that_differ(tmp_path, monkeypatch):
    first = make_run(tmp_path / "a" / "ppo", [{"reward/mean": 1}], kl=config.KL(coef=0.1))
    second = make_run(tmp_path / "b" / "ppo", [{"reward/mean": 2}, {"reward/mean": 3}], kl=config.KL(coef=0.5))
    monkeypatch.chdir(tmp_path)
    assert command("--run", first.path, "--run", second.path) == 0
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    results = "Reward 1.00 training, one step 3.00 training, first → last step"
    assert section(page, "differing") == f"Setting a/ppo b/ppo kl.coef 0.1 0.5 {results}"
    assert page.index('id="differing"') < page.index('id="summary"')
    lines = drawn("Reward", first, second).lines
    assert [line.get_ydata().tolist() for line in lines] == [[1], [2, 3]]
    assert lines[0].get_color() != lines[1].get_color()
    for line, name in zip(lines, ("a/ppo", "b/ppo"), strict=True):
        assert f'background: {line.get_color()}"></i><bdi>{name}<' in page


def test_threads_get_the_same_page_and_leave_matplotlib_as_it_was(tmp_path):
    run, before = make_run(tmp_path, [{"loss": 1}, {"loss": 2}]), repr(matplotlib.rcParams)
    with ThreadPoolExecutor(4) as pool:
        pages = list(pool.map(render_report, [[run]] * 4))
    assert len({tuple(re.findall(r' d="([^"]*)"', page)) for page in pages}) == 1
    assert repr(matplotlib.rcParams) == before


def test_the_command_writes_into_the_run_folder_without_jax_or_pyplot(tmp_path):
    make_run(tmp_path, [{"loss": 1}])
    arguments = [sys.executable, "-X", "importtime", "-m", "jaxrlhf.report", "--run", tmp_path]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert imported & {"jax", "matplotlib.pyplot", "matplotlib.figure"} == {"matplotlib.figure"}
    assert str(tmp_path / "report.html") in result.stdout
    assert chart_titles((tmp_path / "report.html").read_text(encoding="utf-8")) == ["Loss"]


@pytest.mark.parametrize(
    ("file", "text", "arguments", "message"),
    [
        (None, None, ["--run", "missing"], "is not a run folder"),
        (None, None, ["--run", "run"], "named twice"),
        (None, None, ["--out", "run"], "Cannot write"),
        ("config.json", "{", [], "not the config.json"),
        ("metrics.jsonl", "not JSON\n", [], "Cannot read the run"),
        ("metrics.jsonl", '{"loss": 1}\n', [], "Cannot read the run"),
        ("metrics.jsonl", '{"step": 1, "loss": "low"}\n', [], "Cannot read the run"),
        ("rollouts/step_000001.jsonl", "[]\n", [], "Cannot read the run"),
    ],
)
def test_bad_input_exits_with_2(tmp_path, monkeypatch, capsys, file, text, arguments, message):
    monkeypatch.chdir(tmp_path)
    run = make_run(tmp_path / "run")
    if file:
        run.write(run.path / file, text)
    assert command("--run", "run", *arguments) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.rglob("*.html"))


def test_scores_on_prompts_that_are_trained_on_are_not_called_held_out(tmp_path):
    def page(name, **overlap):
        scores = {"reward": 0.5, "pass@2": 0.7, **overlap}
        line = {f"{prefix}/{name}": value for prefix in ("initial", "eval") for name, value in scores.items()}
        return text_of(render_report([make_run(tmp_path / name, [line])]))

    assert "held out" in (apart := page("apart")) and "no warnings" in apart
    shared = page("shared", trained_on=3)
    assert "held out" not in shared and "evaluated on training prompts, step 0 → 1" in shared
    assert "1 warning" in shared and "At the start. 3 evaluated examples have a prompt that is trained on" in shared


def test_each_source_has_its_figures_and_its_samples(tmp_path):
    first = {"initial/sums/reward": 0.25, "initial/sums/count": 4, "source/sums/reward": 0.5, "source/chat/reward": 7}
    run = make_run(tmp_path, [first, {"eval/sums/reward": 0.75, "source/sums/reward": 0.5, "source/chat/reward": 9}])
    lines = [sample(f"sum {n}", "4", n / 10) | {"source": "sums"} for n in range(8)]
    lines += [sample("hello", text, reward) | {"source": "chat"} for text, reward in (("hi", 9), ("go away", 5))]
    (tmp_path / "rollouts").mkdir()
    for step in (1, 2):
        (tmp_path / f"rollouts/step_{step:06d}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    page = render_report([run])
    assert chart_titles(page) == ["Reward on sums", "Reward on chat"]
    assert "Reward on sums 0.250 → 0.750 held out" in section(page, "summary")
    assert "Reward on chat 7.00 → 9.00 training" in section(page, "summary")
    chat, sums = section(page, "favoured").split("sums · Step 2")
    assert "go away" in chat and "sum 7" in sums and "hello" not in sums
    assert "hello" in section(page, "completions")


def test_a_source_that_was_last_drawn_long_ago_has_its_samples(tmp_path):
    lines = [{"source/usual/episodes": 1, "source/rare/episodes": int(step == 2)} for step in range(1, 10)]
    run = make_run(tmp_path, lines)
    run.write_samples("rollouts", 2, [sample("seldom", "asked", 1) | {"source": "rare"}])
    run.write_samples("rollouts", 9, [sample("often", "asked", 1) | {"source": "usual"}])
    page = render_report([run])
    assert re.search(r"rare · Step 2 .* seldom .* usual · Step 9 .* often", section(page, "favoured"))
    assert "rare Episodes 1 Share of the mix 10%" in section(page, "sources")


def test_the_unscored_share_of_a_lone_source_counts_every_round(tmp_path):
    lines = [{"reward/unscored": 4}, {"reward/unscored": 2, "groups/rounds": 2}]
    run = make_run(tmp_path, lines, rollout=config.Rollout(4, samples_per_prompt=2))
    assert "Unscored 25% 6 of 24 training episodes" in section(render_report([run]), "summary")
