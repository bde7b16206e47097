"""Resumption and input validation of the starter, without training."""

import pytest
from filelock import FileLock

from nnunetv2_transrender.demo.sandbox import DATASET, Sandbox
from nnunetv2_transrender.demo.starter import build_starter_model
from nnunetv2_transrender.errors import TransRenderError


@pytest.fixture
def run_until_failure(tmp_path, monkeypatch):
    """Return a function that runs stubbed commands until `failing_step`, and lists the started steps."""

    def run_steps(failing_step, case_count=5, **overrides):
        def run_command(sandbox, command, hint):
            (sandbox.directory / "nnUNet_raw" / DATASET / "labelsTr").mkdir(parents=True, exist_ok=True)
            started_steps.append(command.split()[command.startswith("transrender ")])
            if started_steps[-1] == failing_step:
                raise KeyboardInterrupt

        started_steps = []
        monkeypatch.setattr(Sandbox, "run", run_command)
        with pytest.raises(KeyboardInterrupt):
            build_starter_model(tmp_path / "starter.zip", "cpu", case_count, 2, overrides)
        return started_steps

    return run_steps


def test_starter_resumes_at_the_interrupted_or_changed_step(run_until_failure):
    assert len(run_until_failure(failing_step="nnUNetv2_train")) == 4
    assert run_until_failure(failing_step="tune") == ["nnUNetv2_train", "tune"]
    assert run_until_failure(failing_step="tune", epochs=20) == ["configure", "nnUNetv2_train", "tune"]
    with pytest.raises(TransRenderError, match=r"was started with .* --cases 5"):
        run_until_failure(failing_step="tune", case_count=6)


def test_concurrent_starter_is_rejected(run_until_failure, tmp_path):
    run_until_failure(failing_step="configure")
    with FileLock(tmp_path / "starter.unfinished" / "lock"), pytest.raises(TransRenderError, match="Another"):
        run_until_failure(failing_step="configure")


@pytest.mark.parametrize(
    ("existing", "options", "error"),
    [
        ("starter.unfinished/notes.txt", {}, "is not an unfinished starter"),
        ("notes.txt", {"case_count": 0}, "at least 5"),
        ("notes.txt", {"epocs": 3}, "Did you mean epochs"),
    ],
)
def test_invalid_input_is_rejected_before_any_write(run_until_failure, tmp_path, existing, options, error):
    (tmp_path / existing).parent.mkdir(exist_ok=True)
    (tmp_path / existing).touch()
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(TransRenderError, match=error):
        run_until_failure(failing_step="configure", **options)
    assert sorted(tmp_path.rglob("*")) == before
