"""Writes GSM8K as the train.parquet and test.parquet that verl reads."""

import argparse
from pathlib import Path

NAME = "openai/gsm8k"  # verl picks its scorer by this name
# That scorer takes the number after the last "#### ".
INSTRUCTION = "Show your working, then end with a line of the form: #### NUMBER"


def to_record(problem, index):
    number = problem["answer"].rpartition("####")[2].strip().replace(",", "")
    return {
        "data_source": NAME,
        "prompt": [{"role": "user", "content": f"{problem['question']}\n\n{INSTRUCTION}"}],
        "reward_model": {"style": "rule", "ground_truth": number},
        "extra_info": {"index": index},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the two files go")
    parser.add_argument("--source", default=NAME, help="a local copy of the data set")
    options = parser.parse_args()
    targets = {split: options.folder / f"{split}.parquet" for split in ("train", "test")}
    if all(target.exists() for target in targets.values()):
        print(f"GSM8K is already in {options.folder}")
        return

    import datasets

    options.folder.mkdir(parents=True, exist_ok=True)
    splits = datasets.load_dataset(options.source, "main")
    for split, target in targets.items():
        records = [to_record(problem, index) for index, problem in enumerate(splits[split])]
        partial = target.with_suffix(".partial")
        datasets.Dataset.from_list(records).to_parquet(partial)
        partial.replace(target)
        print(f"wrote {len(records)} problems to {target}")


if __name__ == "__main__":
    main()
