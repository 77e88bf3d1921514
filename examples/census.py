"""A CSV file, through spans in a bucket and TFX's 6:2:2 split, to a Keras model.

python examples/census.py adult.data s3://bucket/census

adult.data is the Adult table of Becker and Kohavi, from the UCI Machine Learning Repository (CC BY 4.0). For MinIO,
set AWS_ENDPOINT_URL and the keys. A local directory can replace the bucket.
"""

import sys
from pathlib import Path

import fsspec
import keras

import mldpfs
from mldpfs.loaders.tensorflow import make_dataset

COLUMN_NAMES = "age,work,weight,education,years,marital,job,relation,race,sex,gain,loss,hours,country,income"
NUMERIC_COLUMNS = ["age", "years", "gain", "loss", "hours"]
CATEGORICAL_COLUMNS = ["work", "marital", "job", "relation"]
SPAN_COUNT = 3


def import_spans(path, deliveries, name):
    """Write the CSV file as spans and import each one. In production, another program writes them and cron imports."""
    lines = Path(path).read_bytes().splitlines(keepends=True)
    for span in range(SPAN_COUNT):
        with fsspec.open(f"{deliveries}/span-{span + 1}/v1/adult.csv", "wb") as file:
            file.write(b"".join(lines[span::SPAN_COUNT]))
        ref = mldpfs.import_data(
            deliveries, name, format="csv", pattern="span-{SPAN}/v1/*", names=COLUMN_NAMES, append=True
        )
        print(f"{ref} has {len(mldpfs.open(ref)):,} rows")
    return ref


def build_model(dataset):
    train = dataset.to_arrow(NUMERIC_COLUMNS, split="train")
    inputs = {name: keras.Input((), name=name) for name in NUMERIC_COLUMNS}
    inputs |= {name: keras.Input((), name=name, dtype="int64") for name in CATEGORICAL_COLUMNS}
    features = []
    for name in NUMERIC_COLUMNS:
        values = train[name].to_numpy()
        features.append((inputs[name][:, None] - values.mean()) / values.std())
    features += [keras.ops.one_hot(inputs[name], len(dataset.classes(name))) for name in CATEGORICAL_COLUMNS]
    hidden = keras.layers.Dense(32, "relu")(keras.layers.Concatenate()(features))
    model = keras.Model(inputs, keras.layers.Dense(2, "softmax")(hidden))
    model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def main(path, root_url):
    census = import_spans(path, f"{root_url}/deliveries", f"{root_url}/store/census")
    rule = mldpfs.split(f"{root_url}/store/census:split", {"train": 6, "eval": 2, "test": 2}, tfx=True, dataset=census)
    study = mldpfs.open(mldpfs.package("study", census, rule))
    for split in ("train", "eval", "test"):
        print(f"{split}: {len(study.select(split=split)):,} rows")

    def make_batches(split):
        options = {
            "columns": [*NUMERIC_COLUMNS, *CATEGORICAL_COLUMNS, "income"],
            "encode": [*CATEGORICAL_COLUMNS, "income"],
            "label": "income",
        }
        return make_dataset(study.ref, batch_size=256, split=split, shuffle=split == "train", **options)

    keras.utils.set_random_seed(0)
    model = build_model(study)
    model.fit(make_batches("train"), validation_data=make_batches("eval"), epochs=2, shuffle=False, verbose=0)
    print(f"{study.ref}: test accuracy {model.evaluate(make_batches('test'), verbose=0)[1]:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
