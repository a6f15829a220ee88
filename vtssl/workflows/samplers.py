"""From the settings to what a run trains and validates on."""

from vtssl.data.batching.samplers import IndexSampler, LabelSampler, Sampler
from vtssl.data.batching.stream import StreamSampler
from vtssl.data.records import Records
from vtssl.data.sources.splits import Splits
from vtssl.data.usable import Warn, explain_none
from vtssl.distributed import Processes
from vtssl.evaluation.classification import labelled_share
from vtssl.settings.config import Config
from vtssl.tasks import PAIRS


def samplers(config: Config, processes: Processes) -> tuple[Sampler, Sampler | None]:
    splits, kind = Splits(config.data, labels=config.data.pairing.labelled), PAIRS[config.data.pairs]
    val = None
    if splits.val and (records := kind.usable(splits.val, processes.warn)):
        val = kind.sampler(records, config.train.batch_size, config.seed)
        val.batch_size = min(val.batch_size, val.epoch_size)
        val = val if val.epoch_size >= max(2, processes.count) else None
    if splits.stream:
        return StreamSampler(splits.stream, config.data, config.train.batch_size, config.seed), val
    train = training_sampler(config, splits.train, processes.warn)
    if not train.records:
        raise explain_none(splits.train)
    splits.warn_of_overlap(processes.warn)
    return train, val


def training_sampler(config: Config, records: Records, warn: Warn) -> IndexSampler:
    kind = PAIRS[config.data.pairs]
    records = kind.usable(records, warn)
    # The probe's own choice, so that the two compare at any share.
    if kind.sampler is LabelSampler and config.probe.label_share < 1:
        labels = records.label_matrix(records.classes)
        records = records.select(labelled_share(labels, config.probe.label_share, config.seed))
    return kind.sampler(records, config.train.batch_size, config.seed)
