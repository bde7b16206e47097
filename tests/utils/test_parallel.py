import numpy as np
import torch

from nnunetv2_transrender.utils import parallel
from nnunetv2_transrender.utils.parallel import OUT_OF_MEMORY, run_pipeline


def test_concurrent_cases_stay_within_memory_budget_and_oversized_case_runs_alone(monkeypatch):
    monkeypatch.setattr(parallel, "get_memory_budget", lambda: 100)
    sizes = dict(enumerate(np.random.default_rng(0).choice([5, 40, 70, 300], 200).tolist()))
    active_sizes, snapshots, exported = {}, [], []

    def read(name):
        active_sizes[name] = sizes[name]
        snapshots.append(list(active_sizes.copy().values()))
        return name

    def export(name, result):
        exported.append(result)
        del active_sizes[name]

    assert run_pipeline(list(sizes), read, str, export, size=sizes.get) == {}
    assert sorted(exported) == sorted(map(str, sizes))
    assert all(sum(snapshot) <= 100 or snapshot == [300] for snapshot in snapshots)
    assert max(map(len, snapshots)) > 1


def test_out_of_memory_in_any_stage_fails_only_that_case():
    def allocate(stage, name):
        if name == stage:
            (torch.empty if stage == "predict" else np.empty)(2**50)
        return name

    errors = run_pipeline(
        ["read", "predict", "export", "small"],
        lambda name: allocate("read", name),
        lambda name: allocate("predict", name),
        lambda name, *_: allocate("export", name),
    )
    assert errors == dict.fromkeys(["read", "predict", "export"], OUT_OF_MEMORY)
