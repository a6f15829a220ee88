"""The sections of the settings. Each setting's docstring is its `--help` and its row in docs/settings.md."""

from dataclasses import dataclass, field
from typing import Any, Literal

from vtssl.tables import PAIRINGS, Pairing, Pairs

Format = Literal["csv", "json", "jsonl", "parquet", "flickr", "text", "sidecar", "classes", "images", "shards"]
Reconstruction = Literal["mse", "bce", "revbce"]


@dataclass(frozen=True)
class Data:
    """Where the pairs come from"""

    root: str | None = None
    """COCO, Omniglot or CIFAR-10 in its official layout."""
    year: Literal[2014, 2017] | None = None
    """Which COCO to read where data.root holds both; the later one if unset."""
    train: str | None = None
    """Your own manifest, folder, shards or text file, in place of data.root."""
    val: str | None = None
    """The validation set; if unset, the source's own, or else a held-out share of it."""
    val_share: float | None = None
    """The share to hold out, even of a source with its own validation set. If unset a tenth, up to 5,000 images."""
    hold_out: Literal["images", "classes"] = "images"
    """What data.val_share is a share of. Whole classes suit probe.shots."""
    images: str | None = None
    """The folder that a manifest's image paths start from; the manifest's own if unset."""
    format: Format | None = None
    """What data.train and data.val are, where their names leave it open."""
    encoding: str = "utf-8"
    """The encoding of manifests and caption files."""
    image_column: str | None = None
    """The column of image paths, where it has no usual name."""
    caption_column: str | None = None
    """The column of captions, where it has no usual name."""
    label_column: str | None = None
    """The column of labels for the probe, where it has no usual name."""
    label_separator: str | None = ",;|"
    """Any of these characters separates the labels in a cell; null keeps a cell whole."""
    samples: int | None = None
    """How many usable images streamed shards hold. Saves a counting pass where they have no shards.json."""
    pairs: Pairs = "caption"
    """What X and its signal S are. docs/views.md has the pairs of images, and docs/one-tower.md those for one tower."""
    image_size: int = 224
    """The side, in pixels, of the square that the image tower sees."""
    workers: int | None = None
    """Processes that decode images for each training process; by the number of cores if unset."""
    reduced_decoding: bool = True
    """With augmentation, decode a large JPEG at 1/2, 1/4 or 1/8 size, if its crop keeps enough pixels."""
    cache: str | None = None
    """The folder for the features of frozen and finished towers, which runs may share; cache/ in the run if unset."""
    cache_gigabytes: float = 5.0
    """The most that one tower's cache grows to; 0 turns it off."""
    max_bad_share: float = 0.05
    """Training skips unreadable images, and stops when more than this share of an epoch is unreadable."""

    @property
    def pairing(self) -> Pairing:
        return PAIRINGS[self.pairs]


@dataclass(frozen=True)
class Augment:
    """Random changes to training images"""

    min_crop: float = 0.5
    """The smallest share of the area that a crop keeps; 1 keeps the whole image."""
    flip: bool = True
    """Mirror half of the images, except those whose caption says left or right."""
    stretch: float = 4 / 3
    """The most that a crop's width and height differ, as shares of the image's."""
    color_jitter: float = 0.0
    """How far brightness, contrast and saturation vary."""


@dataclass(frozen=True)
class Views:
    """More random changes, for images without a caption, which they would make untrue"""

    source_size: int | None = None
    """The side of the square that views are cut from; twice data.image_size if unset."""
    rotation: float = 0.0
    """The most degrees that a view turns, either way."""
    shift: float = 0.0
    """The most that a view moves, as a share of the side."""
    hue: float = 0.0
    """How far the hue turns, as a share of the colour wheel."""
    jitter_share: float = 1.0
    """The share of views that get augment.color_jitter and views.hue."""
    grey_share: float = 0.0
    """The share of views that lose their colour."""
    blur_share: float = 0.0
    """The share of views that are blurred, with a deviation of 0.1 to 2 pixels."""


@dataclass(frozen=True)
class Image:
    """The image tower F_X"""

    name: str = "resnet50.a1_in1k"
    """A timm name, a timm model on the Hugging Face hub, a folder that timm saved, a run, or conv4, for drawings."""
    pretrained: bool = True
    """Start from the named weights instead of random ones."""
    frozen: bool = False
    """Keep the weights and statistics as they start."""
    frozen_batch_norm: bool = False
    """Every BatchNorm, those of G and R too, uses its stored statistics. Its scale and shift still train."""
    small_stem: bool = False
    """For a ResNet from scratch on small images: a 3x3 first convolution with no stride, and no first pooling."""
    lr_scale: float = 0.1
    """Pretrained weights learn at this multiple of train.lr."""
    options: dict[str, Any] = field(default_factory=dict)
    """Arguments of the architecture, such as drop_path_rate."""


@dataclass(frozen=True)
class Text:
    """The text tower F_S"""

    name: str = "google-bert/bert-base-uncased"
    """A transformers name or folder, a run, or word vectors; with text.vocabulary_size, an architecture like bert."""
    pretrained: bool = True
    """Start from the named weights instead of random ones."""
    frozen: bool = False
    """Keep the weights as they start, with dropout off. The map to the image width still trains."""
    lr_scale: float = 0.03
    """Pretrained weights learn at this multiple of train.lr."""
    vocabulary_size: int | None = None
    """Learn a vocabulary of at most this size from the captions, for a tower that is not pretrained."""
    max_length: int = 128
    """Longer texts are cut to this many tokens, or to the model's own limit if that is lower."""
    pooling: Literal["mean", "first"] = "mean"
    """The mean over a text's tokens, or its first token ([CLS])."""
    dropout: float | None = None
    """Replaces every dropout rate of the model."""
    options: dict[str, Any] = field(default_factory=dict)
    """Changes to the transformers configuration, such as num_hidden_layers."""


@dataclass(frozen=True)
class Head:
    """The head G, which both towers share"""

    kind: Literal["identity", "linear", "mlp"] = "linear"
    """What G is. mlp has one hidden layer as wide as Z, with a BatchNorm, which sees one micro-batch."""
    dim: int = 512
    """The width of G(Z)."""


@dataclass(frozen=True)
class Objective:
    """The terms of the loss"""

    contrastive: float = 1.0
    """The weight of L_CL; 0 turns it off."""
    forward: float = 0.0
    """The weight of L_FP, for which a decoder draws the image S from Z_X, or a head predicts the target S."""
    inverse: float | None = None
    """The weight of L_IP. If unset 0.1; 0 for one tower alone, or a frozen image tower, which can discard nothing."""
    bound: Literal["cpc", "js"] = "cpc"
    """The form of L_CL."""
    negatives: Literal["one_way", "both_ways", "both_views"] = "both_ways"
    """Pick S for each X; also X for each S; or each from the other rows of both sides, as NT-Xent does."""
    temperature: float = 0.07
    """Divides the scores of L_CL; the starting value if it is learned."""
    learn_temperature: bool = True
    """Train the temperature, which then stays at 0.01 or above."""
    normalize: bool = True
    """Score G(Z) at unit length."""
    inverse_on: Literal["features", "projections"] = "features"
    """Apply L_IP to Z, or to G(Z)."""
    inverse_normalize: bool = True
    """Apply L_IP at unit length, where it lies between 0 and 4 for any tower."""
    reconstruction: Reconstruction = "mse"
    """The form of L_FP, where S is an image."""
    mask_share: float = 0.15
    """The share of tokens that a masked language model has to predict."""


@dataclass(frozen=True)
class Train:
    """Optimisation"""

    batch_size: int = 128
    """The global batch: the number of pairs that are each other's negatives, on any hardware."""
    micro_batch_size: int | None = None
    """How many pairs pass through a tower at once. Bounds memory and leaves the loss as it is."""
    epochs: int = 10
    """How many times each image or sentence is shown; with same_class and same_drawing, each class."""
    steps: int | None = None
    """The length in steps, which wins over train.epochs; 0 saves the starting weights as a run."""
    optimizer: Literal["adamw", "adam", "lars"] = "adamw"
    """lars has momentum 0.9, and leaves the rate of norms and biases as it is."""
    lr: float = 1e-3
    """The peak rate for new weights."""
    warmup: float = 0.05
    """The share of the run in which the rate rises to its peak."""
    schedule: Literal["cosine", "constant"] = "cosine"
    """The rate after the warm-up."""
    weight_decay: float = 0.05
    """The optimiser's decay. Norms, biases and the temperature have none."""
    clip_norm: float | None = 5.0
    """Longer gradients are scaled down to this norm."""
    precision: Literal["auto", "fp32", "tf32", "fp16", "bf16"] = "auto"
    """The towers' arithmetic. auto is bf16 where the hardware has it, else fp16 on a GPU, else fp32."""
    compile: bool = False
    """Compile the towers that train, with torch.compile. The first steps then take minutes."""
    checkpoint_activations: bool = False
    """Compute activations again in the backward pass. Saves memory, and BatchNorm still sees the whole batch."""
    validate_every: int = 1
    """Epochs between validation losses. The last step always has one."""
    checkpoint_every: int = 500
    """Steps between checkpoints. The last step is always saved."""
    keep_checkpoints: int = 2
    """How many of the newest checkpoints stay."""


@dataclass(frozen=True)
class Probe:
    """Evaluation"""

    tower: Literal["image", "text"] | None = None
    """Whose features the probe and the neighbours read; the image tower's if unset and the run has one."""
    penalty: float | None = None
    """The L2 penalty; if unset, the one with the lowest loss on a held-out fifth of the training set."""
    label_share: float = 1.0
    """The share of the training set whose labels the probe, the neighbours and fine-tuning may use, such as 0.01."""
    shots: int | None = None
    """For classes that training never saw: label the first so many validation images of each, and classify the rest."""
    prompt: str = "a photo of a {}"
    """The caption that stands for a class in zero-shot classification, with {} for its name."""
    blanks: str | None = None
    """For a language model to fill: a CSV file with the columns sentence, answer and group."""
    words: str | None = None
    """Words, with commas between them, whose lean along probe.direction is measured."""
    direction: str = "she - he"
    """Two ends, as words. The first is +1 and the second -1. Several pairs, with commas between them, are averaged."""


@dataclass(frozen=True)
class Information:
    """Measuring what Z keeps and discards"""

    every: int | None = None
    """Epochs between measurements during training, which also measures its start and its end; none if unset."""
    images: int = 10_000
    """The most validation pairs to use. Fewer are faster, and give looser bounds."""
    estimator: Literal["infonce", "smile"] = "infonce"
    """For I(Z;S), and for I(Z;T) where an image has several labels. Only infonce is a bound."""


@dataclass(frozen=True)
class Log:
    """Trackers, beside metrics.jsonl"""

    tensorboard: bool = False
    """Write TensorBoard's files to tensorboard/ in the run folder. Needs the extra of that name."""
    wandb: bool = False
    """Send the metrics to Weights & Biases, as its WANDB_* variables say. Needs the extra of that name."""
