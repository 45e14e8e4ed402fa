"""fairseq-train for Python 3.11 and later, whose dataclasses refuse the defaults in fairseq's and hydra's configs."""

import dataclasses

stock_dataclass = dataclasses.dataclass


def dataclass(cls=None, /, **options):
    if cls is None:
        return lambda cls: dataclass(cls, **options)
    cls = stock_dataclass(cls, **options)
    if cls.__hash__ is None and cls.__module__.startswith(("fairseq", "hydra")):
        cls.__hash__ = object.__hash__
    return cls


dataclasses.dataclass = dataclass

from fairseq_cli.train import cli_main  # noqa: E402  it must see the patched decorator

if __name__ == "__main__":
    cli_main()
