"""The linear probe under shifts: it is fitted on images as they are, and scored on changed ones."""

from collections.abc import Callable

from PIL import Image, ImageFilter
from torch import Tensor
from torchvision.transforms.v2 import functional as tv

from vtssl.data.images.decoding import decode
from vtssl.evaluation import bootstrap
from vtssl.evaluation.base import Evaluation
from vtssl.evaluation.context import Context
from vtssl.evaluation.features import finite_tensor, readable
from vtssl.evaluation.metrics import best_is_right, scorable
from vtssl.evaluation.probe import probe_of
from vtssl.network.embedder import encoder_of
from vtssl.storage.runs import Result

Shift = Callable[[Image.Image], Image.Image]

SHIFTS: dict[str, Shift] = {
    "blur": lambda image: image.filter(ImageFilter.GaussianBlur(0.02 * min(image.size))),
    "hue": lambda image: tv.adjust_hue(image, 0.1),
    "grey": lambda image: image.convert("L").convert("RGB"),
}


class Shifts(Evaluation):
    title, baseline = "Probe under shifts", "Unchanged"
    metrics = {
        "top1_blur": "Accuracy, blurred by 2% of the side",
        "top1_hue": "Accuracy, with the hue turned by a tenth",
        "top1_grey": "Accuracy, in greyscale",
    }
    on_request = True

    def applies(self, context: Context) -> bool:
        return context.modality == "image" and context.has_labels

    def run(self, context: Context) -> Result:
        (z, labels), probe = scorable(context), probe_of(context)
        right = {
            f"top1_{name}": best_is_right(labels, probe(_shifted(context, SHIFTS[name])).numpy()) for name in SHIFTS
        }
        statistics = {key: bootstrap.mean(found) for key, found in right.items()}
        figures = bootstrap.with_intervals(statistics, context.labelled_groups)
        unchanged = float(best_is_right(labels, probe(z).numpy()).mean())
        return context.about(len(z)) | context.about_train() | figures | {f"baseline_{key}": unchanged for key in right}


def _shifted(context: Context, shift: Shift) -> Tensor:
    """The features of the labelled validation images after a shift."""
    model, processes, records = context.model, context.processes, context.val_features.records
    records = records.select(records.answered(not context.exclusive))
    encoder = encoder_of(model, "image", context.image_tower.precision)
    encoder = encoder._replace(prepare=lambda row: model.transform(shift(decode(records.image(row)))))
    return finite_tensor(readable(encoder, range(len(records)), records, processes, max_bad_share=0)[1], model)
