"""Machines that go while a model is served."""

import openai
import pytest

from tests.serving.machine import HELD_AT
from tests.serving.parts import PROMPT, Fleet, complete, greedy, save_small

TOKENS = 3 * HELD_AT


def interrupted(fleet, model, fault):
    with fleet.holding():
        stream = fleet.client.completions.create(
            model=model, prompt=PROMPT, temperature=0, max_tokens=TOKENS, stream=True
        )
        first = next(stream)
        fault()
    return "".join(chunk.choices[0].text for chunk in (first, *stream))


@pytest.mark.parametrize(
    ("parallel", "engine", "fault"),
    [("tensor", "torch", "freeze"), pytest.param("pipeline", "mlx", "kill", marks=pytest.mark.mlx)],
)
def test_a_stream_resumes_on_the_machines_that_are_left(tmp_path, parallel, engine, fault):
    model = save_small(tmp_path / "model", "qwen2", rope_theta=1e6)  # what mlx-lm assumes
    with Fleet(tmp_path, 2, model, parallel=parallel, engine=engine) as fleet:
        assert interrupted(fleet, model, getattr(fleet.machines[1], fault)) == greedy(model, PROMPT, TOKENS)
        fleet.machines[0].wait_for_output("in float32: one machine.")


def test_a_model_that_no_longer_fits_fails_clearly_and_returns_with_a_new_machine(tmp_path):
    model = save_small(tmp_path / "llama")
    with Fleet(tmp_path, 2, model, max_memory=900e3, max_context=512, max_running=1) as fleet:
        with pytest.raises(openai.APIError, match=r"It needs 6\d\d\.\d kB for weights .* Lend more machines"):
            interrupted(fleet, model, fleet.machines[1].kill)
        with pytest.raises(openai.InternalServerError, match="503 - Cannot serve"):
            complete(fleet.client, model)
        fleet.add()
        fleet.services(until=lambda services: services["m0"].models[0].state == "ready")
        assert complete(fleet.client, model) == greedy(model, PROMPT, 12)


def test_a_dry_run_explains_the_placement_and_what_cannot_fit_is_refused_before_loading(tmp_path):
    model, options = save_small(tmp_path / "llama"), {"max_context": 512, "max_running": 1}
    with Fleet(tmp_path, 3, model, dry_run=True, max_memory=900e3, **options) as fleet:
        assert [machine.wait() for machine in fleet.machines] == [0, 0, 0]
    assert "It needs 2 machines. At a round trip of" in fleet.machines[0].output
    with (
        pytest.raises(Exception, match=r"Cannot serve .* there is 900\.0 kB on m0") as refusal,
        Fleet(tmp_path, 1, model, max_memory=900e3, **options),
    ):
        pass
    assert "Loading" not in str(refusal.value)
