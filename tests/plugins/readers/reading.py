"""Reads a data set into pairs whose features are the raw observations."""

import modalbridge as mb
from modalbridge.config.tables import parse_plugin_table
from modalbridge.data.logs.dataset import LogDataset
from modalbridge_modalities.vector import VectorConfig
from modalbridge_modalities.vector.modality import Vector

REGISTRY = mb.Registry.installed()


def open_logs(path, sensors, reader=None, **data):
    readers = [parse_plugin_table(REGISTRY, "reader", reader)] if reader else None
    config = mb.DataConfig(path=str(path), **data)
    return LogDataset(config, sensors, readers=readers or REGISTRY.configure_readers())


def read_pairs(path, *sensors, reader=None, **data):
    logs = open_logs(path, sensors, reader, **data)
    modalities = {name: Vector(VectorConfig(), logs.specs[name]) for name in sensors}
    return mb.read_logs(modalities, logs.config, readers=logs.readers)
