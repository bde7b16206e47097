"""Run one round of docs/labelling.md on real patients, and score the parent and the fine-tuned model on others.

python -m benchmarks.accuracy.labelling PARENT CASES.csv

CASES.csv has the columns `case` and `mask`, and one for each of the parent's channels. The parent must not have trained
on these patients. Half of them are the pool, in which the true masks replace the drafts that the report suggests.
"""

import argparse
import csv
import re
import resource
import shutil
import tempfile
from pathlib import Path

import numpy as np
from scipy import stats

from benchmarks.runner import CommandRunner
from nnunetv2_transrender.data.tables import read_case_table
from nnunetv2_transrender.evaluation.statistics import estimate_mean
from nnunetv2_transrender.folders import DEFAULT_TRAINER
from nnunetv2_transrender.outputs.mask_directory import MaskDirectory
from recipes.scoring import score_masks
from recipes.workspace import write_table

DATASET_ID, CONFIGURATION = 1, "fine_tuned"


def split_patients(table, seed, limit):
    """Return the rows of `table`, with absolute paths, as a pool and a test set of at most `limit` patients each."""
    with table.open(newline="", encoding="utf-8-sig") as file:
        rows = [
            {key: cell if key == "case" else table.resolve().parent / cell for key, cell in row.items()}
            for row in csv.DictReader(file)
        ]
    order = np.random.default_rng(seed).permutation(len(rows))
    return [[rows[index] for index in half[:limit]] for half in np.array_split(order, 2)]


def write_scan_table(path, rows):
    """Write `rows` without their masks to `path`, and return it."""
    write_table(path, [{key: cell for key, cell in row.items() if key != "mask"} for row in rows])
    return path


def format_mean(values):
    """Format the mean of per-patient `values` with its bootstrap interval."""
    estimate = estimate_mean(values, np.arange(len(values)))
    if estimate.low is None:
        return f"{estimate.value:.3f}"
    return f"{estimate.value:.3f} (95% interval {estimate.low:.3f} to {estimate.high:.3f})"


def review_drafts(masks, pool, count):
    """Print how well the review rank follows Dice, and replace the first `count` drafts by labelling rank."""
    report, (dice, volumes_ml) = read_case_table(masks / "report" / "volumes.csv"), score_masks([masks], pool)
    review_ranks, labelling_ranks = (
        [int(report[row["case"]][column]) for row in pool] for column in ("review_rank", "labelling_rank")
    )
    correlation = stats.spearmanr(review_ranks, dice)
    print(f"Review rank against Dice of {len(pool)} drafts: Spearman {correlation[0]:.2f}, p={correlation[1]:.3f}\n")
    print("| Case | True mL | Draft Dice | Review rank | Labelled |\n|---|---|---|---|---|")
    files = MaskDirectory(masks).list_masks()
    for position, index in enumerate(np.argsort(labelling_ranks)):
        name, volume_ml = pool[index]["case"], volumes_ml[index]
        if is_labelled := position < count:
            shutil.copyfile(pool[index]["mask"], files[name])
        print(f"| {name} | {volume_ml:.1f} | {dice[index]:.3f} | {review_ranks[index]} | {is_labelled} |", flush=True)


def main():
    """Run the round, and print the scores."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parent", help="a model's path, or a bundled model's name")
    parser.add_argument("table", type=Path, metavar="CASES.csv")
    parser.add_argument("--seed", type=int, default=0, help="of the split into the pool and the test set")
    parser.add_argument("--labelled", type=int, default=10, help="the number of drafts to replace, as in the guide")
    parser.add_argument("--limit", type=int, help="the maximum size of the pool and of the test set")
    parser.add_argument("--set", nargs="+", default=[], help="settings of the fine-tuning, such as epochs=1")
    parser.add_argument("--keep", type=Path, help="a new working directory, which is not deleted")
    parser.add_argument("-device", default="cpu")
    arguments = parser.parse_args()
    parent, device = arguments.parent, ("-device", arguments.device)
    pool, test = split_patients(arguments.table, arguments.seed, arguments.limit)

    with tempfile.TemporaryDirectory() as temporary:
        runner = CommandRunner(root := (arguments.keep or Path(temporary)).resolve())
        pool_table, test_table = write_scan_table(root / "pool.csv", pool), write_scan_table(root / "test.csv", test)
        runner.run("transrender", "predict", "-m", parent, "-i", pool_table, "-o", root / "masks", "--report", *device)
        review_drafts(root / "masks", pool, arguments.labelled)

        runner.run("transrender-convert", "table", pool_table, "--masks", root / "masks", "-d", DATASET_ID)
        runner.run("nnUNetv2_plan_and_preprocess", "-d", DATASET_ID, "--no_pp", "-npfp", 1)
        settings = f"start_from={parent}", *arguments.set
        runner.run("transrender", "configure", "-d", DATASET_ID, "--name", CONFIGURATION, "--set", *settings)
        log = runner.run("nnUNetv2_train", DATASET_ID, CONFIGURATION, 0, "-tr", DEFAULT_TRAINER, *device).output
        print("", *re.findall(r"(?:Training for|Dice on|WARNING|The parent was) .*", log), sep="\n", flush=True)

        scores = {}
        for name, model in {"parent": ("-m", parent), "fine-tuned": ("-d", DATASET_ID)}.items():
            runner.run("transrender", "predict", *model, "-i", test_table, "-o", root / name, *device)
            scores[name] = score_masks([root / name], test)[0]
            print(f"Test Dice of the {name} model, on {len(test)} patients: {format_mean(scores[name])}")
    print(f"Paired difference: {format_mean(scores['fine-tuned'] - scores['parent'])}")
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"CPU time: {(usage.ru_utime + usage.ru_stime) / 60:.1f} minutes")


if __name__ == "__main__":
    main()
