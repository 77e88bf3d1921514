"""One module per loader, run in that loader's environment.

`write_dataset(source, target, **layout)` stores an Arrow file in the loader's format. `open_loader(job, **setting)`
returns an iterable that yields one shuffled epoch of batches per iteration. `measure_loader` times it.
"""
