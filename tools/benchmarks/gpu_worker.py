"""One workload of ``gpu.py``. It runs on either checkout, so it uses only what both have.

It waits for a line on standard input before it prepares and before it measures, and answers each
with a line of JSON.
"""

import copy
import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from itertools import batched, combinations
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import open_clip
import torch
from filelock import FileLock
from mmengine.hooks import Hook
from mmrahp_hpt.protocols.tuning import configure_custom_datasets
from mmrahp_hpt.settings import load_method_config
from PIL import Image
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms.functional import pil_to_tensor

import mmrahp
from mmrahp.encoders.base import build_encoder
from mmrahp.encoders.clip import CLIP
from mmrahp.encoders.precision import get_default_device
from mmrahp.engine.amp import enable_amp
from mmrahp.engine.runner import Runner
from mmrahp.registry import TRANSFORMS
from mmrahp.utils.files import write_json

# `tests` is a namespace package, in which HPT's test_models.py would hide the toolbox's directory.
import_module('tests').__path__ = [str(Path(mmrahp.__file__).parents[1] / 'tests')]
# The tests' inputs and random weights. They have no annotations for mypy to follow.
synthetic, workloads, tiny, cuda_tests = (
    import_module(f'tests.{name}')
    for name in ('test_devices.synthetic', 'test_devices.workloads', 'test_hosts.tiny', 'test_cuda')
)

# The warm-up and the timed steps of each precision. Both precisions get the same batches.
STEP_COUNTS = dict(pe_net=(20, 21), sgtr=(3, 7), ovsgtr=(2, 7), vs3=(1, 5), hpt=(8, 20))
TEST_IMAGE_COUNTS = (2, 5)
# Sizes that are common in Visual Genome.
IMAGE_SIZES = [(500, 375), (500, 333), (800, 600), (375, 500), (1024, 768), (500, 400), (640, 427)]
IMAGE_COUNT, OBJECTS_PER_IMAGE, DETECTION_COUNT = 82, 12, 80
HPT_CLASS_COUNT, HPT_IMAGES_PER_CLASS = 50, 7
VARIANTS = ('float32', '`--amp`')


@TRANSFORMS.register_module()
class SeedByImage:
    """Gives an image the same augmentation in every process and pass."""

    def __call__(self, results: dict) -> dict:
        np.random.seed(int(Path(results['img_path']).stem))
        return results


class MeasurementFinished(Exception):
    pass


def write_inputs(directory: Path) -> None:
    for architecture in ('ViT-B-32-quickgelu', 'ViT-B-16-quickgelu'):
        synthetic.write_clip(directory / 'models', architecture)
    generator = np.random.default_rng(0)
    sizes = generator.choice(IMAGE_SIZES, IMAGE_COUNT).tolist()
    (directory / 'graphs').mkdir()
    synthetic.write_dataset(directory / 'graphs', sizes, OBJECTS_PER_IMAGE)

    names = list(dict.fromkeys(open_clip.IMAGENET_CLASSNAMES))[:HPT_CLASS_COUNT]
    image = Image.open(directory / 'graphs/0.png')
    for name in names:
        (directory / 'classes' / name).mkdir(parents=True)
        for index in range(HPT_IMAGES_PER_CLASS):
            image.save(directory / 'classes' / name / f'{index}.jpg')
    graph = {
        'Entities': names[:5],
        'Attributes': ['small', 'dark green', 'long and narrow', 'striped'],
        'Entity-to-Entity Relationships': [dict(entity1=names[0], entity2=names[1])],
        'Entity-to-Attribute Relationships': [dict(entity=names[0], attribute='small')],
    }
    descriptions = {name: [f'A {name}, view {index}.' for index in range(5)] for name in names}
    write_json(directory / 'description/classes.json', descriptions)
    write_json(directory / 'structure/classes.json', dict.fromkeys(names, [graph] * 5))


def draw_text_embeddings(
    encoder: CLIP, texts: Sequence[str], dtype: torch.dtype = torch.float32, truncate: bool = False
) -> Tensor:
    """Replaces ``encode_text``: the full bank has 400,000 texts, and a run encodes them once."""
    device = get_default_device()
    generator = torch.Generator(device).manual_seed(len(texts))
    vectors = torch.randn(len(texts), encoder.embed_dim, device=device, generator=generator)
    return F.normalize(vectors, dim=1).to(dtype).cpu()


def load_config(workload: str, directory: Path, **model: Any) -> Any:
    if workload == 'hpt':
        cfg = load_method_config('hpt', 'base_to_new')
        language = str(directory / 'description/classes.json')
        configure_custom_datasets(cfg, str(directory / 'classes'), 'a photo of a {}.', language)
        cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = None
    else:
        cfg = synthetic.load_full_size_config(workload, directory / 'graphs', **model)
        cfg.model.classifiers.rahp.bank.super_entities = 'vg30'
        loader = cfg.train_dataloader
        loader.sampler.shuffle = False
        loader.dataset.indices = loader.batch_size * sum(STEP_COUNTS[workload])
        loader.dataset.pipeline.insert(0, dict(type='SeedByImage'))
    cfg.default_hooks.checkpoint = None
    cfg.update(work_dir=str(directory / f'work_{os.getpid()}'), log_level='ERROR')
    return cfg


def get_synchronized_time() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


def summarize_variant(durations: Sequence[float], values: Any) -> dict[str, Any]:
    peak_gb = torch.cuda.max_memory_allocated() / 1e9
    torch.cuda.reset_peak_memory_stats()
    return dict(seconds=median(durations), peak_gb=peak_gb, values=values)


def time_calls(jobs: Sequence[Callable[[], Tensor]]) -> dict[str, Any]:
    durations, outputs = [], []
    for job in jobs:
        start = get_synchronized_time()
        outputs.append(job())
        durations.append(get_synchronized_time() - start)
    return summarize_variant(durations, outputs[-1].tolist())


@contextmanager
def disable_randomness(model: Any) -> Iterator[None]:
    """No dropout, and random numbers from the CPU, so that two versions sample the same pairs."""
    rates = [
        (module, name, value)
        for module in model.modules()
        for name, value in vars(module).items()
        if name in ('p', 'dropout')
    ]
    workloads.disable_dropout(model)
    with cuda_tests.CpuRandomMode():
        yield
    for module, name, value in rates:
        setattr(module, name, value)


class TimingHook(Hook):
    """Times the Runner's iterations, data loading included, without and then with ``--amp``."""

    priority = 'HIGHEST'  # LoggerHook resets the peak memory.

    def __init__(self, workload: str, directory: Path, wait: Callable[[], None]) -> None:
        self.workload, self.wait = workload, wait
        self.lock_path = directory / (
            'large.lock' if workload in ('ovsgtr', 'vs3') else f'{os.getpid()}.lock'
        )
        self.warm_up_count, self.step_count = STEP_COUNTS[workload][0], sum(STEP_COUNTS[workload])
        self.times: list[float] = []
        self.results: dict[str, dict] = {}

    def before_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None) -> None:
        if self.times:
            return
        amp_cfg = copy.deepcopy(runner.cfg.optim_wrapper)
        enable_amp(amp_cfg)
        self.wrappers = runner.optim_wrapper, runner.build_optim_wrapper(amp_cfg)
        if self.workload == 'hpt':
            images = torch.randint(
                256, (8, 3, 224, 224), generator=torch.Generator().manual_seed(0)
            )
            data_batch = dict(inputs=images.byte(), labels=torch.arange(8))
        else:
            tiny.diversify_queries(runner.model).compile_vocabulary(
                runner.model.vocabulary, 'sgdet'
            )
        # The two large hosts take turns, so that their activations fit in the GPU's memory.
        with FileLock(self.lock_path):
            self.losses = [self.compute_losses(runner.model, w, data_batch) for w in self.wrappers]
            torch.cuda.empty_cache()
        self.wait()
        torch.cuda.reset_peak_memory_stats()
        self.times.append(get_synchronized_time())

    @staticmethod
    def compute_losses(model: Any, wrapper: Any, data_batch: dict) -> list[float]:
        with disable_randomness(model):
            with wrapper.optim_context(model):
                losses = workloads.compute_losses(model, model.data_preprocessor(data_batch, True))
            model.parse_losses(losses)[0].backward()
        model.zero_grad()
        return [losses[name].item() for name in sorted(losses)]

    def after_train_iter(self, runner: Any, *args: Any, **kwargs: Any) -> None:
        self.times.append(get_synchronized_time())
        if len(self.times) <= self.step_count:
            return
        index = len(self.results)
        durations = np.diff(self.times)[self.warm_up_count :].tolist()
        self.results[VARIANTS[index]] = summarize_variant(durations, self.losses[index])
        if len(self.results) == len(VARIANTS):
            raise MeasurementFinished
        runner.optim_wrapper.optimizer.state.clear()
        runner.optim_wrapper, self.times = self.wrappers[1], self.times[-1:]


def measure_training(workload: str, directory: Path, wait: Callable[[], None]) -> dict:
    runner = Runner.for_training(load_config(workload, directory))
    runner.register_hook(hook := TimingHook(workload, directory, wait))
    with suppress(MeasurementFinished):
        runner.train()
    return hook.results


@torch.no_grad()
def measure_sgdet(directory: Path, wait: Callable[[], None]) -> dict:
    runner = Runner.for_training(load_config('pe_net', directory, task='sgdet'))
    model, dataset = runner.model, runner.test_dataloader.dataset
    model.init_weights()
    model.eval()

    def predict_scores(item: dict) -> Tensor:
        [sample] = model.test_step({key: [value] for key, value in item.items()})
        assert len(sample.pred_instances) == DETECTION_COUNT
        return sample.pred_relations.scores[:10]

    # Random weights give every class about 1/151, below the detector's threshold.
    model.detector.roi_head.bbox_head.fc_cls.register_forward_hook(
        lambda _layer, _inputs, logits: 2 * (logits - logits.mean(dim=0)) / logits.std(dim=0)
    )
    jobs = [partial(predict_scores, dataset[index]) for index in range(sum(TEST_IMAGE_COUNTS))]
    for job in jobs[: TEST_IMAGE_COUNTS[0]]:
        job()
    wait()
    return {'': time_calls(jobs[TEST_IMAGE_COUNTS[0] :])}


@torch.no_grad()
def measure_union(directory: Path, wait: Callable[[], None], with_stock: bool) -> dict:
    device, generator = get_default_device(), np.random.default_rng(0)
    clip = build_encoder(device=device)
    assert isinstance(clip, CLIP)
    image = Image.open(directory / 'graphs/0.png').resize((800, 600))
    sides = generator.uniform(0.05, 0.6, (DETECTION_COUNT, 2))
    corners = generator.uniform(0, 1 - sides)
    boxes = (np.hstack([corners, corners + sides]) * np.tile(image.size, 2)).astype(int)
    pairs = np.array(list(combinations(boxes, 2)))
    unions = np.hstack([pairs[..., :2].min(axis=1), pairs[..., 2:].max(axis=1)])
    preprocess = open_clip.image_transform(clip.model.visual.image_size, is_train=False)

    def encode_stock(regions: list) -> Tensor:
        features = []
        for batch in batched(regions, 64, strict=False):
            pixels = torch.stack([preprocess(image.crop(region)) for region in batch])
            features.append(clip.model.encode_image(pixels.to(device)))
        return F.normalize(torch.cat(features).float(), dim=1)

    encode = partial(clip.encode_regions, pil_to_tensor(image).to(device), torch.tensor(unions))
    encode()
    encode_stock(unions[:64].tolist())
    wait()
    results = {'': time_calls([encode] * 3)}
    if with_stock:
        results['stock'] = time_calls([partial(encode_stock, unions.tolist())])
    return results


def main() -> None:
    workload, directory = sys.argv[1], Path(sys.argv[2])
    replies = os.fdopen(os.dup(sys.stdout.fileno()), 'w')
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def wait() -> None:
        print('null', file=replies, flush=True)
        input()

    CLIP.encode_text = draw_text_embeddings  # type: ignore[method-assign,assignment]
    input()
    result = None
    if workload == 'inputs':
        write_inputs(directory)
    elif workload == 'union':
        is_current = tiny.CONFIGS.is_relative_to(Path(__file__).parents[2])
        result = measure_union(directory, wait, with_stock=is_current)
    elif workload == 'sgdet':
        result = measure_sgdet(directory, wait)
    else:
        result = measure_training(workload, directory, wait)
    torch.cuda.empty_cache()
    print(json.dumps(result), file=replies, flush=True)


if __name__ == '__main__':
    main()
