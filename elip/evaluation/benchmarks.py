"""Everything that sets one named benchmark apart from another, as one record each. This module imports no torch."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import Literal

ELIP_FILES = "https://thor.robots.ox.ac.uk/elip/elip_c/step1/"
KARPATHY_FILES = "https://cs.stanford.edu/people/karpathy/deepimagesent/caption_datasets.zip"
COCO_IMAGES = "http://images.cocodataset.org/zips/"
COCO_CLASSES = (
    "/person/bicycle/car/motorcycle/airplane/bus/train/truck/boat/traffic light/fire hydrant//stop sign/parking meter"
    "/bench/bird/cat/dog/horse/sheep/cow/elephant/bear/zebra/giraffe//backpack/umbrella///handbag/tie/suitcase/frisbee"
    "/skis/snowboard/sports ball/kite/baseball bat/baseball glove/skateboard/surfboard/tennis racket/bottle/"
    "/wine glass/cup/fork/knife/spoon/bowl/banana/apple/sandwich/orange/broccoli/carrot/hot dog/pizza/donut/cake/chair"
    "/couch/potted plant/bed//dining table///toilet//tv/laptop/mouse/remote/keyboard/cell phone/microwave/oven/toaster"
    "/sink/refrigerator//book/clock/vase/scissors/teddy bear/hair drier/toothbrush"
)
"""By category id. Some ids are unused."""

type Recalls = Mapping[str, tuple[float, ...]]
"""Recall at 1, 5 and 10, by the backbone's name."""


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    name: str
    title: str
    kind: Literal["captions", "classes", "instances"]
    """What its annotation file holds: captions, the ELIP authors' lists for each class, or COCO-format instances."""
    layout: str = ""
    """What its folder must hold and where to get that, for error messages."""
    folders: tuple[str, ...] = ()
    """What its folder may be called in a suite, best first. With none, it is no part of the suite."""
    files: tuple[str, ...] = ()
    """The names of the annotation file, best first."""
    queries: Container[int] | None = None
    images: Container[int] | None = None
    """With other counts than these, a result is marked as partial."""

    class_names: Mapping[str, str] | None = None
    """By the ids in the annotation file. Otherwise they are in NAME-cat2name.json beside it."""
    skipped_classes: tuple[str, ...] = ()
    numbered_images: str | None = None
    """The pattern of an image's file name, if the annotation file has only numbers."""
    images_beside: str | None = None
    """A neighbouring folder that may hold its images."""
    has_class_folders: bool = False
    """Whether its publishers' class folders can stand in for the annotation file."""

    top_k: Mapping[str, int] = field(default_factory=dict)
    """The candidates that the paper re-ranks with ELIP-C, ELIP-S and ELIP-B."""
    match_weight: float = 1.0
    """The weight of ELIP-B's match logit beside the first stage."""
    squashed: bool = False
    """Whether the paper's authors squash its images to a square, whatever the backbone would do."""
    clip_benchmark_name: str | None = None
    published_first_stage: Recalls = field(default_factory=dict)
    """From open_clip's results table, big_vision's SigLIP 2 page, and the ELIP paper."""
    published_elip: Recalls = field(default_factory=dict)

    @property
    def expected_layout(self) -> str:
        return f"{self.title} is a folder that holds:\n  {self.layout}" if self.layout else ""


_ALL = (
    Benchmark(
        name="coco",
        title="COCO",
        kind="captions",
        layout=f"dataset_coco.json, from {KARPATHY_FILES}\n  val2014/, from {COCO_IMAGES}val2014.zip",
        folders=("coco",),
        files=(
            "dataset_coco.json",
            "coco_karpathy_test.json",
            "coco_test.json",
            "coco_test*.csv",
            "captions_val*.json",
        ),
        queries=(25_000, 25_010),
        images=(5000,),
        top_k={"C": 100, "S": 100, "B": 20},
        clip_benchmark_name="mscoco_captions",
        published_first_stage={
            "ViT-B-32:openai": (30.44, 55.94, 66.87),
            "ViT-B-16:openai": (33.09, 58.42, 68.99),
            "ViT-B-16:datacomp_xl_s13b_b90k": (40.16, 65.95, 75.62),
            "ViT-B-16-SigLIP:webli": (47.78, 72.44, 81.00),
            "google/siglip-base-patch16-224": (47.2,),
            "google/siglip2-base-patch16-224": (52.1,),
            "ViT-SO400M-14-SigLIP-384:webli": (54.21, 76.78, 84.24),
            "ViT-gopt-16-SigLIP2-384:webli": (56.87,),
        },
        published_elip={
            "ViT-B-16:datacomp_xl_s13b_b90k": (45.61,),
            "ViT-SO400M-14-SigLIP-384:webli": (61.03,),
            "ViT-gopt-16-SigLIP2-384:webli": (62.91,),
            "Salesforce/blip2-itm-vit-g-coco": (68.41,),
        },
    ),
    Benchmark(
        name="flickr",
        title="Flickr",
        kind="captions",
        layout=f"dataset_flickr30k.json, from {KARPATHY_FILES}\n"
        "  flickr30k-images/, on request from https://shannon.cs.illinois.edu/DenotationGraph/",
        folders=("flickr",),
        files=("dataset_flickr30k.json", "flickr30k_test.json", "flickr_test*.csv"),
        queries=(5000,),
        images=(1000,),
        top_k={"C": 100, "S": 50, "B": 20},
        clip_benchmark_name="flickr30k",
        published_first_stage={
            "ViT-B-32:openai": (58.78, 83.56, 90.02),
            "ViT-B-16:openai": (62.16, 85.72, 91.92),
            "ViT-B-16:datacomp_xl_s13b_b90k": (67.56, 88.34, 93.00),
            "ViT-B-16-SigLIP:webli": (74.68, 92.30, 95.62),
            "google/siglip-base-patch16-224": (77.9,),
            "google/siglip2-base-patch16-224": (80.7,),
            "ViT-SO400M-14-SigLIP-384:webli": (82.96, 96.10, 98.04),
        },
        published_elip={"ViT-B-16:datacomp_xl_s13b_b90k": (72.30,)},
    ),
    Benchmark(
        name="occluded-coco",
        title="Occluded COCO",
        kind="classes",
        layout=f"karpathy_test_cat_id_2_occ_img_negative_img.json, from {ELIP_FILES}\n"
        f"  val2014/, or else both train2017/ and val2017/, from {COCO_IMAGES}val2014.zip and its neighbours",
        folders=("occluded-coco", "occ_coco", "coco"),
        files=("karpathy_test_cat_id_2_occ_img_negative_img.json",),
        # Its counts are not published. It lies within Karpathy's test split, and has most of COCO's classes.
        queries=range(60, 80),
        images=range(4900, 5001),
        class_names={str(number): name for number, name in enumerate(COCO_CLASSES.split("/")) if name},
        skipped_classes=("1",),  # people
        numbered_images="val2017/{:012d}.jpg",
        images_beside="coco",
        top_k={"C": 500, "S": 500, "B": 100},
        match_weight=0.05,
        squashed=True,
    ),
    Benchmark(
        name="imagenet-r",
        title="ImageNet-R",
        kind="classes",
        layout="README.txt and the class folders n01443537/ ..., "
        "from https://people.eecs.berkeley.edu/~hendrycks/imagenet-r.tar",
        folders=("imagenet-r", "imagenet_r"),
        files=("imagenet-r-annfile.json",),
        queries=(200,),
        images=(30_000,),
        has_class_folders=True,
        # ELIP-B's depth and weight are those of the authors' ImageNet-A routine.
        top_k={"C": 1000, "S": 200, "B": 200},
        match_weight=0.03,
        squashed=True,
    ),
    Benchmark(name="occlusion", title="Our occlusion set", kind="instances", squashed=True),
)
BENCHMARKS = {benchmark.name: benchmark for benchmark in _ALL}
SUITE = tuple(benchmark.name for benchmark in _ALL if benchmark.folders)
UNNAMED = Benchmark(name="", title="", kind="captions")
"""Stands for a user's own test set, which has no published protocol."""
