"""The sections of the settings. Each setting's docstring is its `--help` and its row in docs/settings.md."""

import json
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from vtssl.registry import TASKS
from vtssl.settings.rules import Section, setting

MIN_TEMPERATURE = 0.01

Format = Literal[
    "csv", "workbook", "json", "jsonl", "parquet", "flickr", "text", "sidecar", "classes", "images", "shards"
]
Reconstruction = Literal["mse", "bce", "revbce"]

# A setting of the source is reset when evaluation names other data. A free one may change at any time.
of_source = partial(setting, evaluation="source")
free = partial(setting, resume="free", evaluation="free")


@dataclass(frozen=True)
class Source(Section):
    """The `data` settings that say where records are and how to read them. Readers see only these."""

    root: str | None = of_source(None, path="always", common=True)
    """A folder with COCO, Omniglot or CIFAR-10 in its official layout."""
    year: Literal[2014, 2017] | None = of_source(None)
    """Which release of COCO to read if data.root holds both. The default is the later one."""
    train: str | None = of_source(None, path="always", common=True)
    """Your own training data, in place of data.root: a manifest such as a CSV file, a folder, shards or a text file."""
    val: str | None = of_source(None, path="always", common=True)
    """The validation set. If unset, it is the source's own, or else a share held out of the training data."""
    test: str | None = of_source(None, path="always", resume="free")
    """The test set, which only `evaluate --split test` scores. If unset, it is the source's own, if it has one."""
    val_share: float | None = of_source(None, within=(0, 0.9))
    """The share to hold out, even if the source has a validation set. If unset, a tenth, up to 5,000 images."""
    hold_out: Literal["images", "classes"] = setting("images", evaluation="free")
    """Whether data.val_share holds out single images or whole classes, which probe.shots needs."""
    images: str | None = of_source(None, path="always")
    """The folder that a manifest's image paths are relative to. If unset, it is the manifest's own folder."""
    format: Format | None = of_source(None)  # noqa: RUF009
    """The format of data.train and data.val, if their names do not tell."""
    encoding: str = of_source("utf-8")
    """The text encoding of manifests and caption files."""
    image_column: str | None = of_source(None)
    """The column of image paths, if it has none of the usual names. Commas divide several."""
    caption_column: str | None = of_source(None)
    """The column of captions, if it has none of the usual names."""
    caption_template: str | list[str] | None = of_source(None)  # noqa: RUF009
    """A caption made of columns, such as '{colour} {type} for {gender}', or a list of those."""
    group_column: str | None = of_source("auto")
    """The column of the product, patient or series, whose images stay in one split. With null, there are no groups."""
    label_column: str | None = of_source(None)
    """The column of class labels, if it has none of the usual names."""
    label_separator: str | None = of_source("auto")
    """Each of these characters separates the labels in a cell. auto goes by the whole column; with null, none does."""
    leave_out: str | None = of_source(None, path="always")
    """The pairs.csv of `vtssl audit`. The pairs that you have marked in it are left out of every split."""
    unpaired: str | None = of_source(None, path="always")
    """Further examples for a teacher to label: a .txt file with a text on each line, or any source of images."""
    samples: int | None = of_source(None, at_least=1)
    """The number of usable images in streamed shards. It saves a counting pass if they have no shards.json."""
    split_column: str | None = of_source("split")
    """The column that assigns rows to train, val and test. With null, neither a column nor a path assigns them."""
    allow_overlap: bool = setting(False, resume="free", evaluation="free")
    """Score images that the model has trained on, and leave splits that overlap as they are. Results then say so."""

    def flags(self) -> list[str]:
        """The words with which another command reads the same training rows."""
        names = "root year train images format encoding image_column caption_column caption_template group_column"
        values = {
            name: getattr(self, name) for name in [*names.split(), "label_column", "label_separator", "leave_out"]
        }
        changed = ((name, value) for name, value in values.items() if value != getattr(Source, name))
        return [word for name, v in changed for word in (f"--data.{name}", v if isinstance(v, str) else json.dumps(v))]


@dataclass(frozen=True)
class Data(Source):
    """Data"""

    pairs: str = setting("caption", choices=TASKS)
    """The task, which decides what the input X and its signal S are. See docs/views.md and docs/one-tower.md."""
    image_size: int = setting(224, within=(8, 4096), common=True)
    """Images are resized to a square with this many pixels a side."""
    workers: int | None = free(None, within=(0, 1024))
    """The number of data loader workers for each training process. If unset, it follows the number of cores."""
    reduced_decoding: bool = True
    """Decode a large JPEG at 1/2, 1/4 or 1/8 of its size when training, if its random crop keeps enough pixels."""
    cache: str | None = free(None, path="always")
    """The folder that caches the features of frozen towers. Runs may share one. If unset, it is cache/ in the run."""
    cache_gigabytes: float = free(5.0, within=(0, 10_000))
    """The largest size of one tower's feature cache. 0 turns the cache off."""
    max_bad_share: float = of_source(0.05, within=(0, 1), resume="free")
    """Training skips unreadable images, and stops when more than this share of an epoch is unreadable."""
    captions_per_image: int = setting(1, within=(1, 64))
    """How many of an image's captions a step uses as its positives. The image tower still sees the image once."""


@dataclass(frozen=True)
class Augment(Section):
    """Image augmentation"""

    min_crop: float = setting(0.5, within=(0.01, 1))
    """The smallest share of an image's area that a random crop keeps. 1 turns cropping off."""
    flip: bool = True
    """Flip half of the images horizontally, except those whose caption says left or right."""
    stretch: float = setting(4 / 3, within=(1, 10))
    """The largest factor by which a crop's aspect ratio differs from the image's."""
    color_jitter: float = setting(0.0, within=(0, 1))
    """The strength of random changes to brightness, contrast and saturation."""

    @property
    def is_random(self) -> bool:
        return self.min_crop < 1 or self.flip or self.color_jitter > 0


NO_AUGMENTATION = Augment(min_crop=1.0, flip=False, color_jitter=0.0)


@dataclass(frozen=True)
class Views(Section):
    """Further augmentation, for tasks without captions"""

    source_size: int | None = setting(None, within=(8, 8192))
    """Images are resized to this size before views are cropped from them. If unset, it is twice data.image_size."""
    rotation: float = setting(0.0, within=(0, 180))
    """The largest random rotation, in degrees either way."""
    shift: float = setting(0.0, within=(0, 1))
    """The largest random translation, as a share of the image's side."""
    hue: float = setting(0.0, within=(0, 0.5))
    """The largest random change of hue, as a share of the colour wheel."""
    jitter_share: float = setting(1.0, within=(0, 1))
    """The probability that a view gets augment.color_jitter and views.hue."""
    grey_share: float = setting(0.0, within=(0, 1))
    """The probability that a view is converted to greyscale."""
    blur_share: float = setting(0.0, within=(0, 1))
    """The probability of a Gaussian blur, with a standard deviation of 0.1 to 2 pixels."""


@dataclass(frozen=True)
class Image(Section):
    """The image tower"""

    name: str = setting("resnet50.a1_in1k", path="if_exists", common=True)
    """The image model: a timm or transformers name or folder, a CLIP for its image half, a vtssl run, or conv4."""
    pretrained: bool = True
    """Start from the model's pretrained weights instead of random ones."""
    frozen: bool = setting(False, common=True)
    """Do not train the image tower. Its BatchNorm statistics stay as they are too."""
    frozen_batch_norm: bool = False
    """Every BatchNorm layer, in the heads too, uses its running statistics. Its scale and shift still train."""
    small_stem: bool = False
    """For a ResNet trained from scratch on small images: a 3x3 first convolution with no stride and no max pooling."""
    lr_scale: float = setting(0.1, at_least=0)
    """The learning rate of pretrained image weights, as a multiple of train.lr."""
    options: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for the architecture, such as drop_path_rate."""
    pooling: Literal["model", "class_and_mean"] = "model"
    """An image's features are the model's own pooled output, or its class token joined with the mean of its patches."""
    trainable_blocks: int | None = setting(None, at_least=0)
    """Of a pretrained tower, only the last so many blocks train. The rest is computed once, if its input is fixed."""
    lora_rank: int | None = setting(None, at_least=1)
    """Train low-rank adapters (LoRA) of this rank at train.lr, in place of a pretrained tower's blocks."""
    patch_dropout: float = setting(0.0, within=(0, 0.99))
    """The share of a vision transformer's patches that its trainable blocks skip in a step, which makes it faster."""


@dataclass(frozen=True)
class Text(Section):
    """The text tower"""

    name: str = setting("google-bert/bert-base-uncased", path="if_exists", common=True)
    """The text model: a transformers or sentence-transformers name or folder, a CLIP, a vtssl run, or word vectors."""
    pretrained: bool = True
    """Start from the model's pretrained weights instead of random ones."""
    frozen: bool = setting(False, common=True)
    """Do not train the text tower, and turn its dropout off. The linear map to the image tower's width still trains."""
    lr_scale: float = setting(0.03, at_least=0)
    """The learning rate of pretrained text weights, as a multiple of train.lr."""
    vocabulary_size: int | None = setting(None, at_least=300)
    """Train a new tokenizer with at most this many tokens for a tower from scratch, such as text.name bert."""
    max_length: int = setting(128, at_least=3)
    """Longer texts are truncated to this many tokens, or to the model's own limit if that is lower."""
    pooling: Literal["mean", "first"] = "mean"
    """A text's features are the mean over its tokens, or its first token's. A model with its own pooling keeps it."""
    dropout: float | None = setting(None, within=(0, 0.99))
    """If set, this replaces every dropout rate of the text model, and of the caption decoder."""
    options: dict[str, Any] = field(default_factory=dict)
    """Changes to the model's transformers configuration, such as num_hidden_layers."""
    trainable_blocks: int | None = setting(None, at_least=0)
    """Of a pretrained tower, only the last so many blocks train. The rest is computed once, if its input is fixed."""
    lora_rank: int | None = setting(None, at_least=1)
    """Train low-rank adapters (LoRA) of this rank at train.lr, in place of a pretrained tower's blocks."""


@dataclass(frozen=True)
class Head(Section):
    """The projection head G"""

    kind: Literal["identity", "linear", "mlp"] = "linear"
    """The type of head. mlp has one hidden layer as wide as the features, with BatchNorm."""
    dim: int = setting(512, at_least=1)
    """The size of the embeddings that the head produces."""
    shared: bool = True
    """Images and texts go through the same head, as in the paper. With false each has its own, as in CLIP."""
    start: Literal["random", "fitted"] = "random"
    """fitted starts a linear head from the canonical correlations of the two towers. The heads of init are kept."""

    def shape(self) -> dict[str, Any]:
        """The settings that a saved model has."""
        return {"kind": self.kind, "dim": self.dim, "shared": self.shared}


@dataclass(frozen=True)
class Decoder(Section):
    """The caption decoder, which objective.forward turns on"""

    name: str | None = setting(None, path="if_exists")
    """A pretrained GPT-2 by name or folder, such as distilbert/distilgpt2. If unset, a small one starts at random."""
    input: Literal["features", "grid"] = "features"
    """What it sees of an image: the features Z_X alone, as in the paper, or the grid of the tower's last block."""
    lr_scale: float = setting(0.1, at_least=0)
    """The learning rate of a pretrained decoder's weights, as a multiple of train.lr."""
    options: dict[str, Any] = field(default_factory=dict)
    """Changes to its transformers configuration, such as n_layer or n_embd."""


@dataclass(frozen=True)
class Objective(Section):
    """The loss"""

    contrastive: float = setting(1.0, at_least=0)
    """The weight of the contrastive term L_CL. 0 turns it off."""
    forward: float = setting(0.0, at_least=0)
    """The weight of the forward-predictive term L_FP, in which a decoder or a head predicts S, such as the caption."""
    inverse: float | None = setting(None, at_least=0)
    """The weight of the inverse-predictive term L_IP. If unset it is 0.1, or 0 with one tower or frozen images."""
    distillation: float = setting(0.0, at_least=0)
    """The weight of the term in which the towers learn the embeddings of `teacher`."""
    bound: Literal["cpc", "js", "sigmoid"] = "cpc"
    """The form of the contrastive term: cpc is InfoNCE, js the Jensen-Shannon bound, and sigmoid SigLIP's loss."""
    negatives: Literal["one_way", "both_ways", "both_views"] = "both_ways"
    """one_way picks each X's S from the batch, both_ways also each S's X, and both_views is SimCLR's NT-Xent."""
    temperature: float = setting(0.07, at_least=1e-4)
    """The temperature that divides the contrastive scores, or its starting value if it is learned."""
    learn_temperature: bool = True
    """Train the temperature. It never falls below 0.01, or below its starting value if that is lower."""
    normalize: bool = True
    """Scale the embeddings to unit length in the contrastive term, so that scores are cosines."""
    inverse_on: Literal["features", "projections"] = "features"
    """Whether the inverse-predictive term compares the towers' features or the head's embeddings."""
    inverse_normalize: bool = True
    """Scale both sides to unit length in the inverse-predictive term, which then lies between 0 and 4."""
    reconstruction: Reconstruction = "mse"
    """The reconstruction loss of the forward-predictive term, if the signal is an image."""
    mask_share: float = setting(0.15, within=(0.01, 1))
    """The share of tokens that a masked language model has to predict."""


@dataclass(frozen=True)
class Train(Section):
    """Optimisation"""

    batch_size: int = setting(128, at_least=2, common=True)
    """The batch size over all processes, which is the number of pairs that are each other's negatives."""
    micro_batch_size: int | None = setting(None, at_least=1, resume="warns", common=True)
    """The most pairs that pass through a tower at once. Lower it to save memory; the loss stays the same."""
    epochs: int = setting(10, at_least=0, resume="free", common=True)
    """The number of passes over the training data."""
    steps: int | None = setting(None, at_least=0, resume="free")
    """The number of steps, in place of train.epochs. 0 saves the starting weights as a run."""
    minutes: float | None = setting(None, within=(0.01, 1e6), resume="free", common=True)
    """The time that the whole command may take. vtssl chooses what fits, and more minutes later continue the run."""
    optimizer: Literal["adamw", "adam", "lars"] = "adamw"
    """The optimiser. lars has momentum 0.9, and does not adapt the learning rate of norms and biases."""
    lr: float = setting(1e-3, at_least=0, common=True)
    """The peak learning rate. Pretrained weights use image.lr_scale or text.lr_scale times this."""
    warmup: float = setting(0.05, within=(0, 1))
    """The share of the steps over which the learning rate rises linearly to its peak."""
    schedule: Literal["cosine", "constant"] = "cosine"
    """The learning rate schedule after the warm-up."""
    weight_decay: float = setting(0.05, at_least=0)
    """The weight decay. It does not apply to norms, biases and the temperature."""
    clip_norm: float | None = setting(5.0, at_least=1e-6)
    """Gradients are clipped to this norm. null turns clipping off."""
    precision: Literal["auto", "fp32", "tf32", "fp16", "bf16"] = setting("auto", resume="warns", evaluation="free")
    """The precision that the towers compute in. auto is bf16 if the hardware has it, else fp16 on a GPU, else fp32."""
    compile: bool = setting(False, resume="warns")
    """Compile the towers that train with torch.compile. The first steps then take minutes."""
    checkpoint_activations: bool = setting(False, resume="free")
    """Recompute activations in the backward pass to save memory. Unlike micro-batches, this leaves BatchNorm as is."""
    validate_every: int = setting(1, at_least=1, resume="free")
    """The number of epochs between validations. The last step always has one."""
    checkpoint_every: int = setting(500, at_least=1, resume="free")
    """The number of steps between checkpoints. The last step is always saved."""
    keep_checkpoints: int = setting(2, at_least=1, resume="free")
    """How many of the newest checkpoints are kept."""
    fit_to_data: bool = False
    """Choose the stages, the batch size, the epochs and the like from the data, where you have not set them."""
    keep: Literal["last", "best"] = "last"
    """The weights that become the model. best goes by validation, and keeps the start unless it is clearly beaten."""
    drop_wrong_pairs: bool = True
    """If many pairs look wrong, train without those that are likely to be, unless validation objects."""
    patience: int | None = setting(None, at_least=1, resume="free")
    """End the run after this many validations in a row without a new best."""
    sharded: bool = setting(False, resume="warns")
    """Divide the weights, their gradients and the optimiser's state among the processes, with FSDP2."""
    sync_batch_norm: bool = setting(True, resume="warns")
    """On several GPUs, BatchNorm sees the images of all. With false it sees its own GPU's alone, which is faster."""


@dataclass(frozen=True)
class Probe(Section):
    """Evaluation"""

    tower: Literal["image", "text"] | None = free(None)
    """The tower whose features the probe and the nearest neighbour use. If unset, the image tower if there is one."""
    penalty: float | None = free(None, at_least=1e-9)
    """The linear probe's L2 penalty. If unset, it is chosen on a held-out fifth of the training set."""
    label_share: float = free(1.0, within=(1e-6, 1))
    """The share of the training labels that the probe, the nearest neighbour and fine-tuning may use, such as 0.01."""
    shots: int | None = free(None, at_least=1)
    """For few-shot evaluation: this many validation images of each class are labelled, and the rest are classified."""
    prompt: str = free("a photo of a {}")
    """The caption that stands for a class in zero-shot classification, with {} for the class's name."""
    blanks: str | None = free(None, path="always")
    """A cloze test for a language model: a CSV file with the columns sentence, answer and, optionally, group."""
    words: str | None = free(None)
    """Comma-separated words whose bias along probe.direction is measured."""
    direction: str = free("she - he")
    """The bias direction, as two words. The first scores +1 and the second -1. Comma-separated pairs are averaged."""


@dataclass(frozen=True)
class Information(Section):
    """Estimates of mutual information"""

    every: int | None = free(None, at_least=1)
    """Estimate the information during training: at its start, at its end, and every so many epochs."""
    images: int = free(10_000, at_least=100)
    """The most validation pairs to use. Fewer are faster, and give looser bounds."""
    estimator: Literal["infonce", "smile"] = free("infonce")
    """The estimator of I(Z;S), and of I(Z;T) if images have several labels. Only infonce gives a bound."""


@dataclass(frozen=True)
class Log(Section):
    """Experiment trackers"""

    tensorboard: bool = setting(False, resume="free")
    """Also write the metrics to tensorboard/ in the run folder. Needs `pip install 'vtssl[tensorboard]'`."""
    wandb: bool = setting(False, resume="free")
    """Also send the metrics to Weights & Biases, as its WANDB_* variables say. Needs `pip install 'vtssl[wandb]'`."""
