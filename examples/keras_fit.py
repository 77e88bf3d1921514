"""Keras, with a new order in each epoch.

python examples/keras_fit.py ./store/digits
"""

import sys

import keras

from mldpfs.loaders.tensorflow import make_dataset

options = {"columns": ["pixels", "label"], "label": "label"}
train = make_dataset(sys.argv[1], batch_size=32, shuffle=True, where="id % 5 != 0", **options)
validation = make_dataset(sys.argv[1], batch_size=128, where="id % 5 = 0", **options)

pixels = keras.Input((64,), name="pixels")
model = keras.Model({"pixels": pixels}, keras.layers.Dense(10, "softmax")(pixels))
model.compile(keras.optimizers.SGD(1.0), "sparse_categorical_crossentropy", metrics=["accuracy"])
history = model.fit(train, validation_data=validation, epochs=3, verbose=0).history
print(f"accuracy {history['val_accuracy'][-1]:.2f}")
