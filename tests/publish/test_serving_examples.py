"""The examples of docs/serving.md. They listen on every interface, so each gets a namespace."""

import json
import re
import runpy
import sys
from pathlib import Path

import pytest

from support.namespaces import Site, output_of

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(tmp_path):
    with Site(tmp_path) as site:
        node = site.host("node1")
        node.resolve("node1", "127.0.0.1")

        def run(name):
            environment = {"OMP_NUM_THREADS": "1"}
            example = node.start(sys.executable, EXAMPLES / name, environment=environment)
            status, printed = output_of(example, 110)
            assert status == 0, printed
            return printed

        yield run


@pytest.mark.slow
@pytest.mark.framework
def test_replicas_answer_as_the_trainer_did_at_their_step(run):
    printed = run("serve_weights.py")
    answers = {}
    for step, job, rank, value in re.findall(r"step (\d+): (\w+), rank (.), answers (.+)", printed):
        answers.setdefault((job, int(rank)), {})[int(step)] = float(value)
    trainer = answers["trainer", 0]
    for job, versions in (("early", 10), ("late", 3)):
        steps = list(answers[job, 0])
        assert len(steps) == versions and steps == sorted(steps), printed
        expected = {step: trainer[step] for step in steps}
        assert max(expected.values()) - min(expected.values()) > 1e-4, "the model stands still"
        for rank in range(2):
            assert answers[job, rank] == pytest.approx(expected, abs=1e-5), printed
    assert min(answers["late", 0]) >= min(answers["early", 0])


def test_the_decoder_goes_on_as_one_process_would(run):
    printed = run("hand_over_pages.py")
    example = runpy.run_path(EXAMPLES / "hand_over_pages.py")

    def generate(prompt, forget):
        cache, pages, tokens = example["Cache"](), list(range(example["PAGES"])), list(prompt)
        for position in range(len(prompt) + example["NEW_TOKENS"] - 1):
            if forget and position == len(prompt):
                cache.layers[-1][:] = 0
            token = example["next_token"](cache, pages, position, tokens[position])
            if position + 1 == len(tokens):
                tokens.append(token)
        return tokens[len(prompt) :]

    decoded = [json.loads(it) for it in re.findall(r"goes on (.*)", printed)]
    assert decoded == [generate(prompt, False) for prompt in example["PROMPTS"]], printed
    for tokens, prompt in zip(decoded, example["PROMPTS"], strict=True):
        assert tokens != generate(prompt, True), "the tokens do not depend on the pages"
